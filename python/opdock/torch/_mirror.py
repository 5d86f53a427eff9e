"""Copies of a call's tensors on the CPU, which alias each other as the originals do."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from ._transfer import byte_range, bytes_of, download, fetch, has_wide_gaps, raw, read_as

# An image starts on a multiple of the widest element, so that every view keeps a whole offset.
_ALIGNMENT = 16


def mirror(read: Iterable[Tensor], overwritten: Iterable[Tensor]) -> dict[int, Tensor]:
    """The copy of each tensor, by its `id`. Only the elements of `read` are downloaded."""
    needed = {id(tensor): tensor for tensor in read}
    copies: dict[int, Tensor] = {}
    by_storage = defaultdict(list)
    for key, tensor in (needed | {id(tensor): tensor for tensor in overwritten}).items():
        if tensor.numel() == 0 or tensor._is_zerotensor():
            layout = tensor.shape, tensor.stride()
            copies[key] = torch.empty_strided(*layout, dtype=tensor.dtype, device="cpu")
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(
                copies[key].untyped_storage()
            ).zero_()
        else:
            by_storage[tensor.untyped_storage().data_ptr()].append(tensor)
    for views in by_storage.values():
        image = _Image(views)
        copies |= {id(view): image.view(view) for view in views}
        image.download([view for view in views if id(view) in needed])
    return copies


class _Image:
    """The part of one storage that some views span. Its pages cost nothing until they are filled."""

    def __init__(self, views: list[Tensor]) -> None:
        ranges, stored = [byte_range(view) for view in views], views[0].untyped_storage().nbytes()
        if max(own.stop for own in ranges) > stored:
            raise RuntimeError(f"a tensor reaches past its storage, which has {stored} bytes")
        self._start = min(own.start for own in ranges) // _ALIGNMENT * _ALIGNMENT
        length = max(own.stop for own in ranges) - self._start
        self._bytes = torch.empty(length, dtype=torch.uint8, device="cpu")

    def view(self, original: Tensor) -> Tensor:
        offset = (byte_range(original).start - self._start) // original.element_size()
        copy = self._bytes.new_empty(0, dtype=original.dtype)
        copy.set_(self._bytes.untyped_storage(), offset, original.shape, original.stride())
        return read_as(copy, original)

    def download(self, views: list[Tensor]) -> None:
        for view in filter(has_wide_gaps, views):
            raw(self.view(view)).copy_(raw(fetch(view)))
        for start, stop in _union(byte_range(view) for view in views if not has_wide_gaps(view)):
            source = bytes_of(views[0].untyped_storage())[start:stop]
            download(self._bytes[start - self._start : stop - self._start], source)


def _union(ranges: Iterable[range]) -> list[tuple[int, int]]:
    """The starts and stops of ranges, with those that touch or overlap joined."""
    joined: list[tuple[int, int]] = []
    for start, stop in sorted((own.start, own.stop) for own in ranges):
        if joined and start <= joined[-1][1]:
            start, stop = joined[-1][0], max(joined.pop()[1], stop)
        joined.append((start, stop))
    return joined
