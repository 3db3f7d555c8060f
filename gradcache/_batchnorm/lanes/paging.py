"""Moves the tensors of a lane that waits into the stash, and back before it goes on.

A tensor stays the same object, in whatever frame or graph holds it. Only its memory is exchanged,
for a single number that is spread over its shape.
"""

import weakref
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from gradcache._memory.stash import Stash, Stored
from gradcache._torch.tensors import alive, is_dense, storage_key, users_of

SMALL = 1024  # Bytes. Smaller tensors stay where they are.

Layout = tuple[torch.Size, tuple[int, ...], Any]  # The arguments of `as_strided`.


@dataclass(eq=False)
class _Page:
    """One storage, and the tensors that are known to use it."""

    source: StorageWeakRef  # This keeps the storage's key from being used again.
    storage: Any  # If the caller's thread is to free it.
    tensors: dict[int, weakref.ref[Tensor]] = field(default_factory=dict)
    copy: Stored | None = None  # In the stash, while that has the same values.
    layouts: list[tuple[weakref.ref[Tensor], Layout]] = field(default_factory=list)  # While away.


class Pager:
    """One lane's tensors. `away` is shared by all lanes, and finds a page by a tensor's id.

    With `frees_later`, memory is freed only by `release_unused`, in the thread that calls that.
    """

    def __init__(
        self, stash: Stash, away: dict[int, Callable[[], object]], frees_later: bool
    ) -> None:
        self._stash, self._away, self._frees_later = stash, away, frees_later
        self._pages: dict[int, _Page] = {}
        self._absent: list[_Page] = []
        self._charges: list[Stored] = []  # For tensors that the stash leaves where they are.

    def note(self, tensor: Tensor, is_new: bool, copy: Stored | None = None) -> None:
        """The lane has made a view, or a tensor that `is_new`, perhaps by loading `copy`."""
        if not is_dense(tensor):
            return
        storage = tensor.untyped_storage()
        if storage.nbytes() < SMALL and not self._frees_later:
            return
        if (page := self._pages.get(key := storage_key(tensor))) is None:
            if not is_new:  # A weight or a buffer, say.
                return
            held = storage if self._frees_later else None
            page = self._pages[key] = _Page(StorageWeakRef(storage), held, copy=copy)
        page.tensors[id(tensor)] = weakref.ref(tensor)

    def note_write(self, tensor: Tensor) -> None:
        if page := self._pages.get(storage_key(tensor)):
            page.copy = None

    def release_unused(self) -> None:
        pages = self._pages.items()
        if self._frees_later:
            unused = [key for key, page in pages if not users_of(page.storage)]
        else:
            unused = [key for key, page in pages if page.source.expired()]
        for key in unused:
            del self._pages[key]

    def page_out(self, shared: Container[int]) -> int:
        """Returns the bytes that wait. Tensors whose ids are in `shared` stay, as all use them."""
        self.release_unused()
        size = 0
        for key, page in list(self._pages.items()):
            tensors = [x for x in map(alive, page.tensors.values()) if x is not None]
            tensors = [x for x in tensors if storage_key(x) == key]
            if any(id(tensor) in shared for tensor in tensors):
                del self._pages[key]
            elif tensors and _can_move(tensors):
                size += tensors[0].untyped_storage().nbytes()
                self._send_away(key, page, tensors)
        return size

    def _send_away(self, key: int, page: _Page, tensors: list[Tensor]) -> None:
        first = tensors[0].data
        whole = first.as_strided((first.untyped_storage().nbytes() // first.itemsize,), (1,), 0)
        copy = page.copy or self._stash.put(whole, may_stay=True)
        if copy.holds(whole):
            self._charges.append(copy)
            return
        page.copy, page.storage = copy, None
        page.layouts = [
            (weakref.ref(x), (x.shape, x.stride(), x.storage_offset())) for x in tensors
        ]
        page.tensors = {id(x): weakref.ref(x) for x in tensors}
        self._absent.append(self._pages.pop(key))
        filler = first.new_full((), torch.nan if first.is_floating_point() else 0)
        for tensor in tensors:
            tensor.data = filler.expand(tensor.shape)
            self._away[id(tensor)] = lambda: self._bring_back(page)

    def page_in(self) -> None:
        self._charges.clear()
        while self._absent:
            if key := self._bring_back(page := self._absent[-1]):
                self._pages[key] = page
            self._absent.pop()

    def close(self) -> None:
        self._pages.clear()

    def _bring_back(self, page: _Page) -> int | None:
        """A page that another lane asks for is shared, and its own lane forgets it."""
        whole = None
        for reference, layout in page.layouts:
            if (tensor := alive(reference)) is not None:
                assert page.copy is not None
                whole = page.copy.load_to(tensor.device) if whole is None else whole
                tensor.data = whole.as_strided(*layout)
        for identity in page.tensors if page.layouts else ():
            self._away.pop(identity, None)
        page.layouts = []
        if whole is None:
            return None
        if page.copy is not None and page.copy.holds(whole):
            page.copy = None
        page.source = StorageWeakRef(whole.untyped_storage())
        page.storage = whole.untyped_storage() if self._frees_later else None
        return storage_key(whole)


def _can_move(tensors: list[Tensor]) -> bool:
    """Whether these are all users of a storage that is worth moving, and read it alike."""
    storage = tensors[0].untyped_storage()
    is_any_unknown = users_of(storage) != len(tensors)
    return (
        storage.nbytes() >= SMALL
        and not is_any_unknown
        and all(
            x.dtype == tensors[0].dtype
            and not (x.is_complex() or x.is_quantized or x.is_inference())
            for x in tensors
        )
    )
