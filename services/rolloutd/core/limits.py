"""The largest things that rolloutd takes. Each is far above real use; past it, it refuses."""

BATCH_SIZE = 32_768  # Groups.
GROUP_SIZE = 1_024  # Rollouts.
ROLLOUT_TOKENS = 1 << 20  # In a prompt, and in a response.
HELD_GROUPS = 300_000  # In the buffer, with the batches that it keeps.
FAILED_GROUPS = 50_000  # Held besides those, as bare prompts, to be requeued.
REQUEST_BYTES = 64 << 20  # From a trainer or an outside producer, over gRPC or REST.
GROUP_BYTES = 2_000 << 20  # As stored. A client reads a group as one protobuf message, of 2 GiB.
SEQUENCES = 1_024  # In a rollout.
ROLES = 32  # In a task, and with a reward in one rollout.
ENDPOINT_REQUEST_BYTES = 16 << 20  # From an agent.
ENDPOINT_MESSAGES = 32_768  # In such a request.
ENDPOINT_TOKENS = 1 << 22  # In all the sequences of a rollout, with their prompts.
COLUMNS = 32  # In a sequence.
TOP_LOGPROBS = 256  # For each token, from the sampler or from a teacher.
LIST_NUMBERS = 4_096  # For each token, in a ragged column such as the sampling mask.
MASK_TOP_K = 2_048  # With a kept mask. An engine may also keep the ids that tie with the last.
REWARD = 1e30  # In magnitude, so that rewards and advantages stay finite in float32.
UNEXPORTED_GROUPS = 10_000  # Rejected groups that wait for `export.dir`. Production waits at this.
ADDITION_BYTES = 16 << 20  # The JSON of the rows in one call to add prompts.
ADDED_ROWS = 1_000_000  # Added to one task by all calls.
ADDED_BYTES = 256 << 20  # Likewise.
GENERATED_ROWS = 2_000_000_000  # From a generator. A row's number is stored in 32 bits.
PAGE_ROWS = 1_000  # In a page of prompts, or of a search.
SEARCH_CHARACTERS = 10_000  # In a search's text, and in its regex.
FOUND_CHARACTERS = 20_000  # Of each response in a search's page.
QUERY_DEPTH = 16
QUERY_TERMS = 10_000  # Comparisons and listed values together.
BROADCAST_ADDRESSES = 16

# An agent whose group leaves its node has `abort_timeout_s` and `CLEAN_UP_S` to return. It is then
# cancelled, and has `UNWIND_S` to end. The buffer waits `REPORT_S` more for a recalled lease.
CLEAN_UP_S = 30.0
UNWIND_S = 10.0
REPORT_S = 30.0
IMAGE_BYTES = 16 << 20
IMAGE_PIXELS = 1 << 25  # Such as 8,192 by 4,096.
IMAGES = 256  # In a sequence.
