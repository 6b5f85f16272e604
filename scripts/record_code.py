"""python scripts/record_code.py: add the hashes of the code that exports get today to those that `verify` trusts."""

from tokeneng.cards import catalog
from tokeneng.exporter.bundle import shipped_code
from tokeneng.inference.trust import RELEASED, record_line


def unrecorded():
    pairs = [f"{method}+check" for method in catalog.METHODS if method != catalog.CHECK]
    lines = {
        record_line(name, text.encode())
        for family in catalog.FAMILIES
        for method in (*catalog.METHODS, *pairs)
        for name, text in shipped_code(method, family).items()
    }
    return sorted(lines - set(RELEASED.read_text(encoding="utf-8").splitlines()), key=lambda line: line.split()[1])


if __name__ == "__main__":
    added = unrecorded()
    with RELEASED.open("a", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in added)
