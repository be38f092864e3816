"""Answers one rollout's requests, each with a turn that its recorder samples or has stored.

A request's work is a task of its own, which outlives a client that hangs up, so that a retry can
join it. A turn enters the tree, and is trained on, only once a client has been given it.

Each policy role has a tree of its own, so no sequence holds the turns of two roles.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from rolloutd.chat import Message, TooLong
from rolloutd.config.section import suggest
from rolloutd.core import limits
from rolloutd.core.parts import images_in
from rolloutd.errors import Unavailable
from rolloutd.inference.endpoint.codec import Codec
from rolloutd.inference.endpoint.exchange import ChatRequest, NoRoom, Refusal, Reply
from rolloutd.inference.endpoint.frozen import PASSED_ON, Declined, FrozenTurns
from rolloutd.inference.endpoint.notices import BRANCH, REASONING, Cause, Notices, cause_of
from rolloutd.inference.endpoint.prefixes import PrefixCache
from rolloutd.inference.endpoint.tree import Form, Node, Place, Question, Tree, encoded_form_of
from rolloutd.inference.interrupt import Interrupted
from rolloutd.inference.rollouts.generation import GroupContext
from rolloutd.inference.rollouts.recorder import Recorder
from rolloutd.inference.rollouts.turns import RecordedTurn


@dataclass(eq=False)
class _Call:
    """A request, and its retries."""

    digest: str
    question: Question | None  # None once a client has its reply.
    place: Place
    work: asyncio.Task[tuple[RecordedTurn | None, Reply]] = field(init=False)
    clients: int = 0  # Those that wait for it now.


class Responder:
    def __init__(
        self,
        group: GroupContext,
        recorder: Recorder,
        frozen: FrozenTurns,
        codec: Codec,
        notices: Notices,
        on_failure: Callable[[Exception], None],
    ) -> None:
        """`on_failure` is told why the rollout cannot go on here."""
        self._group, self._recorder, self._codec = group, recorder, codec
        self._notices, self._on_failure = notices, on_failure
        self._frozen, self.roles = frozen, list(group.task.roles)
        self._trees: dict[str, Tree] = defaultdict(Tree)  # By role.
        self._last: Node | None = None  # The policy's last turn that a client was given.
        self._forms = PrefixCache[tuple[Form, bytes]]()
        self._calls: dict[str, list[_Call]] = {}  # By digest.
        self._by_key: dict[str, _Call] = {}
        self._is_closed = False
        # Each is called before the client can know of it.
        self.on_turn: Callable[[], None] = lambda: None
        self.on_no_room: Callable[[], None] = lambda: None

    @property
    def conversation(self) -> list[Message]:
        lineage = self._last.lineage if self._last else []
        return [message for node in lineage for message in node.messages]

    @property
    def context_limit(self) -> int:
        lengths = (w.server.info.max_length for w in self._group.workers if w.server.info)
        return max(lengths, default=limits.ROLLOUT_TOKENS)

    @property
    def token_budget(self) -> int:
        return self._group.task.sampling.max_tokens

    def role_of(self, model: str) -> str:
        """Raises `Refusal`. The policy must not answer, and be trained, for a misspelled role."""
        if self.roles and model not in self.roles:
            raise Refusal(f"there is no role {model!r:.100}; {suggest(model, self.roles)}", 404)
        return model if self.roles else ""

    def why_exhausted(self, role: str) -> str:
        if role not in self._frozen.models:
            return self._recorder.why_exhausted(role)
        return "max_turns" if self._frozen.counts[role] >= self._recorder.max_turns else ""

    async def ask(
        self, request: ChatRequest, *, is_retry: bool, idempotency_key: str | None
    ) -> list[Reply]:
        """A reply for each of the request's choices that the rollout has room for.

        It waits through pauses and updates. Raises `Refusal`.
        """
        self._check_it_is_open()
        with self._recorder.awaiting_a_turn():
            calls = []
            for choice in range(request.choices):
                question = self._question(request, choice)
                key = idempotency_key and f"{choice} {idempotency_key}"
                calls.append(self._earlier(question, is_retry, key) or self._begin(question))
                if key:
                    self._by_key[key] = calls[-1]
            for call in calls:
                call.clients += 1
            try:
                await asyncio.wait([call.work for call in calls])
            finally:
                for call in calls:
                    call.clients -= 1
            return self._give_all(calls)

    async def count_tokens(self, request: ChatRequest) -> int:
        """An estimate, if they are far more than the context holds."""
        question = self._question(request)
        try:
            parent, ids = await self._context_for(question, self._place_of(question))
        except NoRoom as refusal:
            return refusal.tokens
        return len(ids) + (parent.context_end if parent else 0)

    async def close(self) -> None:
        """Ends the turns that are being sampled. After an interrupt, it awaits their tokens."""
        self._is_closed = True
        running = [c.work for same in self._calls.values() for c in same if not c.work.done()]
        self._check_for_outages()
        try:
            if running and self._group.interrupt.is_set:
                await asyncio.wait(running)
        finally:
            for work in running:
                work.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    def _check_for_outages(self) -> None:
        """An agent that has given up on a role that is down is replayed, and keeps its tokens."""
        for call in (call for same in self._calls.values() for call in same):
            model = call.question and self._frozen.models.get(call.question.request.role)
            if model and model.outage and not call.work.done():
                self._on_failure(Unavailable(model.outage))

    def _place_of(self, question: Question) -> Place:
        return self._trees[question.request.role].place_of(question)

    def _question(self, request: ChatRequest, choice: int = 0) -> Question:
        forms = self._forms.map(lambda _, message: encoded_form_of(message), request.messages)
        return Question(request, forms, choice)

    def _earlier(self, question: Question, is_retry: bool, key: str | None) -> _Call | None:
        """The call that this request joins, if it needs no sample of its own.

        A turn whose client has hung up is as good as a new sample, even if this is no retry.
        """
        if keyed := self._by_key.get(key or ""):
            if keyed.digest != question.digest:
                raise Refusal("this Idempotency-Key was used for another request")
            return keyed
        same = self._calls.get(question.digest, [])
        unseen = [call for call in same if call.question]
        abandoned = [call for call in unseen if not call.clients]
        if abandoned:
            return abandoned[0]
        if same and is_retry and not key:
            return unseen[0] if unseen else same[-1]
        return None

    def _begin(self, question: Question) -> _Call:
        role, ignored = question.request.role, question.request.ignored
        honoured = PASSED_ON if role in self._frozen.models else ()
        self._notices.of_ignored({k: v for k, v in ignored.items() if k not in honoured})
        call = _Call(question.digest, question, self._place_of(question))
        self._trees[role].note_sent_back(question, call.place)
        call.work = asyncio.create_task(self._answer(question, call.place))
        call.work.add_done_callback(lambda _: self._forget_if_refused(call))
        self._calls.setdefault(call.digest, []).append(call)
        return call

    def _forget_if_refused(self, call: _Call) -> None:
        if call.work.cancelled() or call.work.exception():
            self._calls[call.digest].remove(call)
            self._by_key = {key: own for key, own in self._by_key.items() if own is not call}

    def _give_all(self, calls: list[_Call]) -> list[Reply]:
        self._check_it_is_open()
        errors = [error for call in calls if (error := call.work.exception())]
        if other := next((error for error in errors if not isinstance(error, NoRoom)), None):
            raise other
        replies = [self._give(call) for call in calls if not call.work.exception()]
        if errors and isinstance(full := errors[0], NoRoom):
            self._recorder.note_refusal(full.reason, str(full))
            self.on_no_room()
            if not replies:
                raise full
        return replies

    def _give(self, call: _Call) -> Reply:
        """The first client to be given a call's reply makes its turn count."""
        turn, reply = call.work.result()
        if question := call.question:
            call.question = None
            self._recorder.note_message(question.request.role, reply.message)
        if question and turn:
            cause = self._cause_of(turn, question, call.place)
            self._last = self._trees[turn.role].add(turn, question, call.place, reply)
            self._recorder.keep(turn, str(cause or ""))
            self.on_turn()
            if cause:
                self._notices.of_new_sequence(cause)
        return reply

    def _cause_of(self, turn: RecordedTurn, question: Question, place: Place) -> Cause | None:
        """None if the turn goes on with its parent's sequence, or is its role's first."""
        if turn.parent:
            return BRANCH if turn.parent.is_continued else None
        if place.parent:
            return REASONING
        has_spoken = any(kept.role == turn.role for kept in self._recorder.kept)
        return cause_of(question, self._trees[turn.role]) if has_spoken else None

    async def _answer(self, question: Question, place: Place) -> tuple[RecordedTurn | None, Reply]:
        request = question.request
        try:
            if request.role in self._frozen.models:
                self._check_budget(request.role)
                return None, await self._frozen.reply(request, question.digest)
            turn = self._recorder.claim(question.digest) or await self._new_turn(question, place)
            await self._recorder.sample(turn, request.stop, request.max_tokens)
            if not turn.length:
                raise self._no_room(turn.finish, turn.context_end)
            return turn, await self._codec.reply(request, turn)
        except Refusal:
            raise
        except Declined as declined:  # The policy's words may be the cause, so it gets no new try.
            raise self._no_room("context_limit", 0, str(declined)) from None
        except Interrupted as interruption:
            self._on_failure(interruption)
            raise Refusal("the rollout has left this node", 503) from None
        except Exception as error:  # noqa: BLE001 - the rollout fails with it
            self._on_failure(error)
            raise Refusal(f"the rollout has failed: {error}", 500) from None

    async def _new_turn(self, question: Question, place: Place) -> RecordedTurn:
        self._check_budget(role := question.request.role)
        parent, ids = await self._context_for(question, place)
        self._check_budget(role)  # Another request may have used it up meanwhile.
        length = len(ids) + (parent.context_end if parent else 0)
        if length >= self.context_limit:
            raise self._no_room("context_limit", length)
        if not self._recorder.can_store(length):
            raise self._no_room("length", length, "the rollout has too many sequences or tokens")
        images = images_in(question.request.messages[place.known if parent else 0 :])
        return self._recorder.begin(question.digest, role, parent, ids, images)

    async def _context_for(
        self, question: Question, place: Place
    ) -> tuple[RecordedTurn | None, list[int]]:
        """The turn whose ids the request goes on from, if there is one, and the ids after that."""
        request, codec, node = question.request, self._codec, place.parent
        used = 0
        try:
            if not node or await self._drops_reasoning(request, node):
                return None, await codec.prompt_ids(request, self.context_limit)
            has_only_results = all(form.role == "tool" for form in question.forms[place.known :])
            if has_only_results and request.format_rule == node.format_rule:
                request = replace(request, format_rule="")  # It was given with the user's question.
            used, last_id = node.turn.context_end, node.turn.ids[-1]
            room = self.context_limit - used
            return node.turn, await codec.gap_ids(request, place.known, last_id, room)
        except TooLong as error:
            raise self._no_room("context_limit", used + error.tokens) from None
        except ValueError as error:
            raise Refusal(f"the model cannot be given these messages: {error}") from None

    async def _drops_reasoning(self, request: ChatRequest, last: Node) -> bool:
        """Of the turns whose sampled ids lead up to the end of this one."""
        thoughts = []
        for node in reversed(last.lineage) if self._codec.follows_template else ():
            thoughts.append(node.reply.reasoning)
            if not node.turn.parent:
                break
        return any(thoughts) and await self._codec.drops_any(request, thoughts[::-1])

    def _check_it_is_open(self) -> None:
        if self._is_closed:
            raise Refusal("the rollout's agent has ended", 503)

    def _check_budget(self, role: str) -> None:
        if reason := self.why_exhausted(role):
            raise self._no_room(reason, 0)

    def _no_room(self, reason: str, tokens: int, detail: str = "") -> NoRoom:
        """`tokens` is raised above the limit, since clients compare the error's two figures."""
        details = {
            "context_limit": "the model's context is full",
            "length": "the rollout has used up its sampling.max_tokens",
            "max_turns": "the rollout has used up its max_turns",
        }
        limit = self.context_limit
        return NoRoom(reason, detail or details[reason], tokens=max(tokens, limit + 1), limit=limit)
