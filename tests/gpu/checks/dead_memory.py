"""Frees whose memory is still needed, or is needed again, while room on the card is short.

Run it with a budget of 512 MiB. Each hazard yields tensors with the seeds of the patterns that they
must hold. No two patterns are alike, so bytes that were dropped or mixed up cannot pass.
"""

import functools
import itertools
import time

import findings
import torch

MIB = 1 << 20
SIZE = 32 * MIB
SLOW_CYCLES = 400_000_000  # A fifth of a second.

seeds = itertools.count(1)


def empty(size=SIZE):
    return torch.empty(size // 4, dtype=torch.int32, device="cuda")


def write(tensor, seed):
    return tensor.random_(generator=torch.Generator("cuda").manual_seed(seed))


def fresh(size=SIZE):
    """A tensor with a new pattern, and its seed."""
    seed = next(seeds)
    return write(empty(size), seed), seed


def by_kernel(target, source):
    torch.add(source, 0, out=target)


def by_copy(target, source):
    target.copy_(source)


def stall():
    """Whatever follows on the current stream stays queued for a while."""
    torch.cuda._sleep(SLOW_CYCLES)


def squeeze(size=80 * MIB):
    """Takes more than the budget, in tensors too large for a hazard's blocks, and frees it."""
    tensors = [fresh(size)[0] for _ in range(560 * MIB // size)]
    for tensor in tensors:
        tensor.add_(1)


def verified(tensor, seed):
    expected = write(torch.empty_like(tensor), seed)
    assert torch.equal(tensor, expected), (
        f"{(tensor != expected).sum()} of {len(tensor)} words at {tensor.data_ptr():#x} are wrong"
    )
    return tensor[::1024].sum().item()


def hazard(steps=None, *, rounds=2, ballast=9):
    """A second round meets memory that the first left dead. Ballast is live, and over budget."""
    if steps is None:
        return functools.partial(hazard, rounds=rounds, ballast=ballast)

    @functools.wraps(steps)
    def check():
        live = [fresh(64 * MIB) for _ in range(ballast)]
        sums = [verified(*pair) for _ in range(rounds) for pair in steps()]
        squeeze(112 * MIB)  # Fits in none of the cached blocks, so their room is wanted.
        return sums + [verified(*pair) for pair in live]

    return check


class LateReads:
    """Two tensors, which a kernel and a copy read only after a stall."""

    def __init__(self):
        self.sources, self._seeds = zip(fresh(), fresh(), strict=True)
        self._targets = [empty().zero_() for _ in self.sources]

    def queue(self):
        # Once early, since fetching a tensor or loading a kernel could wait out the stall.
        for target, source in zip(self._targets, self.sources, strict=True):
            by_kernel(target, source)
            target.zero_()
        stall()
        by_kernel(self._targets[0], self.sources[0])
        by_copy(self._targets[1], self.sources[1])

    def queue_on(self, stream):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.queue()

    def free(self, recording=None):
        for source in self.sources if recording else ():
            source.record_stream(recording)
        self.sources = ()

    def results(self):
        torch.cuda.synchronize()
        return zip(self._targets, self._seeds, strict=True)


@hazard(rounds=1, ballast=0)
def used_only_on_the_fast_path():
    """forefetch has not seen which streams read the tensors."""
    own, other, side = LateReads(), LateReads(), torch.cuda.Stream()
    examined = findings.counter("examined_launches")
    other.queue_on(side)
    own.queue()
    assert findings.counter("examined_launches") == examined, "the fast path was left"
    other.free(recording=side)
    own.free()
    squeeze()
    yield from own.results()
    yield from other.results()


@hazard
def freed_while_queued():
    reads = LateReads()
    reads.queue()
    reads.free()
    squeeze()
    yield from reads.results()


@hazard
def reused_at_once():
    """One block is reused whole and the other in part, while their old contents are still due."""
    reads = LateReads()
    addresses = {source.data_ptr() for source in reads.sources}
    reads.queue()
    reads.free()
    heirs = [fresh(SIZE), fresh(SIZE // 2 + 4096)]
    assert addresses & {heir.data_ptr() for heir, _ in heirs}, "no block was reused"
    squeeze()
    yield from reads.results()
    yield from heirs


@hazard(rounds=1)
def reused_after_any_pause():
    """Some reuse falls at the very moment at which the free's memory is being discarded."""
    for pause in range(60):
        fresh()
        if pause % 2:
            torch.cuda.synchronize()
        time.sleep(1e-5 * 1.17**pause)  # Up to a tenth of a second.
        yield fresh()


@hazard
def record_stream():
    reads, side = LateReads(), torch.cuda.Stream()
    reads.queue_on(side)
    reads.free(recording=side)
    torch.cuda.current_stream().synchronize()  # The tensors' own stream has passed the free.
    squeeze()
    yield from reads.results()


@hazard
def side_streams():
    """One pair lives wholly on a side stream. The other is lent to one, which is waited for."""
    home, borrower = torch.cuda.Stream(), torch.cuda.Stream()
    lent = LateReads()
    with torch.cuda.stream(home):
        own = LateReads()
        own.queue()
    own.free()
    squeeze()
    lent.queue_on(borrower)
    torch.cuda.current_stream().wait_stream(borrower)
    lent.free()
    squeeze()
    yield from own.results()
    yield from lent.results()


@hazard
def reused_by_another_stream():
    """The block's own stream has passed the free. Another has written it and is yet to read it."""
    side, seed = torch.cuda.Stream(), next(seeds)
    target = empty().zero_()
    address = fresh()[0].data_ptr()
    heir = empty()
    assert heir.data_ptr() == address, "the block was not reused"
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        write(heir, seed)
        stall()
        by_kernel(target, heir)
    torch.cuda.current_stream().synchronize()
    squeeze()
    torch.cuda.synchronize()
    yield heir, seed
    yield target, seed

    # A block changes its stream only by way of the driver.
    del heir
    torch.cuda.empty_cache()
    with torch.cuda.stream(side):
        moved = fresh()
        stall()
    squeeze()
    torch.cuda.synchronize()
    yield moved


@hazard(rounds=1)
def sharing_a_page():
    """Tensors of odd sizes lie end to end in one block, and every other one is freed."""
    sizes = [(5 * MIB + 512, 3 * MIB // 2, 9 * MIB + 4096)[index % 3] for index in range(24)]
    empty(sum(sizes))
    row = [fresh(size) for size in sizes]
    ends = [tensor.data_ptr() + tensor.nbytes for tensor, _ in row]
    joints = {tensor.data_ptr() for tensor, _ in row}.intersection(ends)
    assert sum(joint % (2 * MIB) != 0 for joint in joints) >= 12, "few tensors share a page"
    for first in (0, 1):
        row[first::2] = [None] * 12
        torch.cuda.synchronize()
        squeeze()
        yield from row[1 - first :: 2]
        row[first::2] = [fresh(size) for size in sizes[first::2]]
    yield from row


@hazard(rounds=1)
def graph_pools():
    """Replays use blocks that were reported free during the capture. Two graphs share them."""
    source, _ = fresh()

    def there_and_back(key):
        return source.bitwise_xor(key).bitwise_not().bitwise_xor(key).bitwise_not()

    there_and_back(0)
    graphs, outputs = [], []
    for key in (0x1234, 0x5678):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=graphs[0].pool() if graphs else None):
            outputs.append(there_and_back(key))
        graphs.append(graph)
    for _ in range(3):
        squeeze()
        write(source, seed := next(seeds))
        stall()
        for graph in graphs:
            graph.replay()
        squeeze()
        for output in outputs:
            yield output, seed


if __name__ == "__main__":
    # The first needs a card that has never been short. A failed capture spoils all after it.
    findings.run(
        used_only_on_the_fast_path,
        freed_while_queued,
        reused_at_once,
        reused_after_any_pause,
        record_stream,
        side_streams,
        reused_by_another_stream,
        sharing_a_page,
        graph_pools,
    )
