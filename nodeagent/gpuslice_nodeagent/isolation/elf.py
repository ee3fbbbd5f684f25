"""Reads and redirects what a shared library imports, as patchelf does. No I/O."""

import io
import re
import sys
from collections.abc import Collection

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from gpuslice.domain.errors import UserError

# It takes no argument and changes nothing, so it can stand in for any call whose result is unused.
_HARMLESS = "getpid"
# Of 64-bit ELF. The loader passes over an auxiliary library that it cannot find.
_DT_AUXILIARY, _DYNAMIC_ENTRY_BYTES = 0x7FFFFFFD, 16
_STB_WEAK, _SYMBOL_INFO_OFFSET = 2, 4
_GLIBC = re.compile(rb"\0GLIBC_(\d+)\.(\d+)")


class SharedLibrary:
    def __init__(self, content: bytes) -> None:
        self._content = bytearray(content)
        try:
            elf = ELFFile(io.BytesIO(content))
            self._sections = {it.name: it.header for it in elf.iter_sections()}
            self._symbols = {
                symbol.name: index
                for table in elf.iter_sections("SHT_DYNSYM")
                for index, symbol in enumerate(table.iter_symbols())  # type: ignore[attr-defined]
                if symbol["st_shndx"] == "SHN_UNDEF"
            }
            self.needed = {
                tag.needed: index
                for table in elf.iter_sections("SHT_DYNAMIC")
                for index, tag in enumerate(table.iter_tags())  # type: ignore[attr-defined]
                if tag["d_tag"] == "DT_NEEDED"
            }
            """The files that it was built to need, each with the index of its entry."""
            strings = self._sections[".dynstr"]
        except (ELFError, KeyError):
            raise UserError("it is not a shared library") from None
        self._strings = slice(strings.sh_offset, strings.sh_offset + strings.sh_size)

    def __bytes__(self) -> bytes:
        return bytes(self._content)

    @property
    def glibc(self) -> tuple[int, int]:
        """The oldest release with which it loads."""
        needed = _GLIBC.findall(self._content[self._strings])
        return max(((int(major), int(minor)) for major, minor in needed), default=(0, 0))

    def replace_needed(self, old: str, new: str, *, optional: bool = False) -> None:
        """The new name may not be the longer, as nothing in the file moves."""
        if (index := self.needed.get(old)) is None:
            return
        before, after = (b"\0" + it.encode().ljust(len(old) + 1, b"\0") for it in (old, new))
        self._content[self._strings] = self._content[self._strings].replace(before, after)
        if optional:
            at = self._sections[".dynamic"].sh_offset + index * _DYNAMIC_ENTRY_BYTES
            self._content[at : at + 8] = _DT_AUXILIARY.to_bytes(8, sys.byteorder)

    def weaken(self, functions: Collection[str]) -> None:
        """The library then loads even where nothing defines them."""
        table = self._sections[".dynsym"]
        for name in self._symbols.keys() & functions:
            at = table.sh_offset + table.sh_entsize * self._symbols[name] + _SYMBOL_INFO_OFFSET
            self._content[at] = _STB_WEAK << 4 | self._content[at] & 0xF

    def disable(self, functions: Collection[str]) -> None:
        """The library's own calls to these do nothing. The program's are not touched."""
        for name in self._symbols.keys() & functions:
            if _HARMLESS not in self._symbols:
                raise UserError(f"its call of {name} cannot be switched off")
            for table in filter(None, map(self._sections.get, (".dynsym", ".gnu.version"))):
                source, target = (
                    table.sh_offset + table.sh_entsize * self._symbols[it]
                    for it in (_HARMLESS, name)
                )
                entry = self._content[source : source + table.sh_entsize]
                self._content[target : target + table.sh_entsize] = entry
