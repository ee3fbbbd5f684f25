"""Reads and redirects what a shared library imports, as patchelf does. No I/O."""

import io
import re
from collections.abc import Collection, Mapping

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from gpuslice.domain.errors import UserError

# It takes no argument and changes nothing, so it can stand in for any call whose result is unused.
_HARMLESS = "getpid"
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

    def replace_needed(self, names: Mapping[str, str]) -> None:
        """No new name may be longer than the old one, as nothing in the file moves."""
        strings = self._content[self._strings]
        for old, new in names.items():
            padded = new.ljust(len(old), "\0")
            strings = strings.replace(f"\0{old}\0".encode(), f"\0{padded}\0".encode())
        self._content[self._strings] = strings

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
