"""vLLM's CPU platform, with torch in place of the C++ kernels that PyPI's wheel lacks.

For tests only: full causal attention, no speculative decoding, no structured output.
"""

import torch
import torch.nn.functional as F
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

KERNELS = {}


class TorchCpu(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # Selects vLLM's own model runner for CPUs without Triton.

    @classmethod
    def import_kernels(cls):
        for name, function in KERNELS.items():
            setattr(torch.ops._C, name, function)


def kernel(function):
    KERNELS[function.__name__] = function
    return function


def spans(slots, starts):
    starts = starts.tolist()
    return zip(slots.tolist(), starts, starts[1:], strict=False)


@kernel
def init_cpu_memory_env(nodes):
    pass


@kernel
def gather_block_table_cpu(table, out, slots, num_blocks, rows):
    for row, slot in enumerate(slots.tolist()):
        count = int(num_blocks[slot])
        out[row, :count] = table[slot, :count]


@kernel
def compute_slot_mapping_cpu(table, out, slots, starts, positions, block_size, enabled, pad):
    out.fill_(pad)
    for slot, start, end in spans(slots, starts) if enabled else ():
        at = positions[start:end]
        out[start:end] = table[slot, at // block_size] * block_size + at % block_size


@kernel
def prepare_prefill_inputs_cpu(ids, next_ids, slots, starts, all_ids, prefill_len, computed):
    for slot, start, end in spans(slots, starts):
        done = int(computed[slot])
        if done < prefill_len[slot]:
            ids[start:end] = all_ids[slot, done : done + end - start]


@kernel
def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, seq_lens):
    seq_lens.zero_()
    for row, (slot, start, end) in enumerate(spans(slots, starts)):
        done = int(computed[slot])
        seq_lens[row] = done + end - start
        positions[start:end] = torch.arange(done, done + end - start)


@kernel
def prepare_mrope_positions_cpu(out, in_prompt, shifts, slots, starts, prefill_len, computed):
    for slot, start, end in spans(slots, starts):
        at = int(computed[slot]) + torch.arange(end - start)
        rows = in_prompt[len(out) * slot : len(out) * (slot + 1)]
        out[:, start:end] = rows[:, at] if at[0] < prefill_len[slot] else at + shifts[slot]


@kernel
def combine_sampled_and_draft_tokens_cpu(ids, slots, last, starts, seq_lens, prefill_len, *_):
    ends = starts[1 : len(slots) + 1].long() - 1
    decoding = seq_lens[: len(slots)] > prefill_len[slots]
    ids[ends[decoding]] = last.view(-1)[slots[decoding]].to(ids.dtype)
    return ends


@kernel
def post_update_cpu(
    slots, computed, last, counts, sampled, taken, rejected, starts, all_ids, total
):
    for row, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        for token in sampled[row, : int(taken[row])].tolist():
            last[slot] = all_ids[slot, int(total[slot])] = token
            total[slot] += 1
            if counts is not None:
                counts[slot, token] += 1
        fed = 0 if starts is None else int(starts[row + 1] - starts[row])
        computed[slot] += fed - int(rejected[row])


@kernel
def get_prompt_logprobs_token_ids_cpu(count, starts, slots, computed, all_ids):
    out = torch.zeros(count, dtype=torch.int64)
    for slot, start, end in spans(slots, starts):
        following = all_ids[slot, int(computed[slot]) + 1 :][: end - start]
        out[start : start + len(following)] = following
    return out


@kernel
def apply_logit_bias_cpu(
    logits,
    slots,
    positions,
    n_allowed,
    allowed,
    n_bias,
    bias_ids,
    bias,
    min_lens,
    n_stop,
    _,
    stop,
    __,
):
    for row, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=True):
        if n_allowed[slot]:
            ids = allowed[slot, : n_allowed[slot]].long()
            kept = row[ids]
            row.fill_(-torch.inf)[ids] = kept
        row[bias_ids[slot, : n_bias[slot]].long()] += bias[slot, : n_bias[slot]]
        if position + 1 < min_lens[slot]:
            row[stop[slot, : n_stop[slot]].long()] = -torch.inf


@kernel
def gumbel_sample_cpu(logits, slots, temperatures, seeds, positions, scale, *_):
    """As in vLLM, the draw depends only on the seed and the position. The numbers differ."""
    out, generator = [], torch.Generator()
    for row, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=True):
        temperature = float(temperatures[slot])
        if temperature == 0:
            out.append(int(row.argmax()))
            continue
        generator.manual_seed(hash((int(seeds[slot]), position)) % 2**32)
        sums = (row / temperature if scale else row).softmax(-1).cumsum(-1, dtype=torch.float64)
        draw = torch.rand((), generator=generator, dtype=torch.float64) * sums[-1]
        out.append(int(torch.searchsorted(sums, draw, right=True)))
    return torch.tensor(out)


@kernel
def get_scheduler_metadata(*_):
    return torch.empty(0)


@kernel
def cpu_attn_reshape_and_cache(key, value, keys, values, places, *_):
    real = (places >= 0).nonzero()[:, 0]
    block, offset = places[real] // keys.shape[2], places[real] % keys.shape[2]
    keys[block, :, offset], values[block, :, offset] = key[real], value[real]


@kernel
def cpu_attention_with_kv_cache(
    query,
    keys,
    values,
    out,
    starts,
    seq_lens,
    scale,
    causal,
    alibi,
    window,
    table,
    cap,
    _,
    sinks,
    *__,
):
    if not causal or alibi is not None or sinks is not None or cap or window not in (-1, (-1, -1)):
        raise NotImplementedError("this stand-in has only full causal attention")
    out, size = out.view(query.shape), keys.shape[2]
    for row, (length, start, end) in enumerate(spans(seq_lens, starts)):
        blocks = table[row, : -(-length // size)]
        k, v = (
            cache.index_select(0, blocks).transpose(0, 1).flatten(1, 2)[None, :, :length]
            for cache in (keys, values)
        )
        count = end - start
        mask = None if count == 1 else torch.ones(count, length, dtype=bool).tril(length - count)
        q = query[None, start:end].transpose(1, 2)
        seen = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        out[start:end] = seen[0].transpose(0, 1)
