"""Writes the inputs of bounds.py. Each is written in pieces, so that the process stays small."""

import gzip
import random
import string
import sys
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

#: These are short, so that two million of them stay under the limit on a line's length.
WORDS = ["he", "she", "met", "saw", "at", "the", "old", "inn", "eva", "tom", "rome", "oslo"]
OFFICE = "http://schemas.openxmlformats.org"
SHEET_NAMESPACE = f'xmlns="{OFFICE}/spreadsheetml/2006/main"'
RELATION = f"{OFFICE}/officeDocument/2006/relationships"
SHEET_COLUMNS = "ABCDE"


def write_table(path: Path, rows: int, columns: int, classes: int) -> None:
    """Writes columns of random numbers, and a label that takes each class in turn."""
    generator = random.Random(path.name)
    numbers = [f"{generator.gauss(0, 1):.4f}" for _ in range(10_000)]
    with path.open("w") as file:
        print(*(f"sensor_{number}" for number in range(columns)), "label", sep=",", file=file)
        for number in range(rows):
            cells = ",".join(generator.choices(numbers, k=columns))
            file.write(f"{cells},class_{number % classes}\n")


def write_long_row(path: Path, words: int) -> None:
    generator = random.Random(0)
    path.write_text(" ".join(generator.choices(WORDS, k=words)) + "\n")


def write_compressed_table(path: Path, gigabytes: int) -> None:
    """Writes one row over and over. A gzip file may be a chain of members, so one is reused."""
    member = gzip.compress(b"1,2,class\n" * 1_000_000)
    with path.open("wb") as file:
        file.write(gzip.compress(b"x,y,label\n"))
        file.writelines([member] * (100 * gigabytes))


def write_stray_cell_workbook(path: Path, last_row: int) -> None:
    """The unused sheet has two cells, at opposite corners of a grid that is 50 columns wide."""
    first = '<row r="1"><c r="A1"><v>1</v></c></row>'
    last = f'<row r="{last_row}"><c r="AX{last_row}"><v>1</v></c></row>'
    _write_workbook(path, [first, last], [])


def write_numbers_workbook(path: Path, rows: int) -> None:
    _write_workbook(path, _counting_rows(rows, "n"), [])


def write_texts_workbook(path: Path, rows: int) -> None:
    """Every cell of the unused sheet has its own text. As in Excel, the sheets share one list."""
    texts = (f"order {number:08d}" for number in range(rows * len(SHEET_COLUMNS)))
    _write_workbook(path, _counting_rows(rows, "s"), texts)


def _counting_rows(rows: int, kind: str) -> Iterator[str]:
    """The cells count upwards. They are numbers with kind "n", and indices of texts with "s"."""
    for row in range(1, rows + 1):
        numbered = enumerate(SHEET_COLUMNS, (row - 1) * len(SHEET_COLUMNS))
        cells = (f'<c r="{column}{row}" t="{kind}"><v>{n}</v></c>' for n, column in numbered)
        yield f'<row r="{row}">{"".join(cells)}</row>'


def _wanted_rows() -> Iterator[str]:
    records = [("x", "y", "label"), *((n, n * 7 % 31, f"class_{n % 2}") for n in range(200))]
    for row, record in enumerate(records, 1):
        cells = (
            f'<c r="{column}{row}" t="inlineStr"><is><t>{cell}</t></is></c>'
            for column, cell in zip("ABC", record, strict=True)
        )
        yield f'<row r="{row}">{"".join(cells)}</row>'


def _write_workbook(path: Path, unused_rows: Iterable[str], texts: Iterable[str]) -> None:
    """Writes the unused sheet, and after it a sheet of 200 labelled rows.

    The XML is written directly, because a library takes minutes over millions of cells.
    """
    sheets = {"unused": unused_rows, "wanted": _wanted_rows()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as book:

        def part(name: str, opening: str, items: Iterable[str], closing: str) -> None:
            with book.open(name, "w") as file:
                file.write(opening.encode())
                file.writelines(item.encode() for item in items)
                file.write(closing.encode())

        def relations(name: str, kind: str, targets: dict[str, str]) -> None:
            links = (
                f'<Relationship Id="{key}" Type="{RELATION}/{kind}" Target="{target}"/>'
                for key, target in targets.items()
            )
            opening = f'<Relationships xmlns="{OFFICE}/package/2006/relationships">'
            part(name, opening, links, "</Relationships>")

        book.writestr(
            "[Content_Types].xml", f'<Types xmlns="{OFFICE}/package/2006/content-types"/>'
        )
        relations("_rels/.rels", "officeDocument", {"book": "xl/workbook.xml"})
        targets = {name: f"worksheets/{name}.xml" for name in sheets}
        relations("xl/_rels/workbook.xml.rels", "worksheet", targets)
        listed = (
            f'<sheet name="{name}" sheetId="{number}" r:id="{name}"/>'
            for number, name in enumerate(sheets, 1)
        )
        opening = f'<workbook {SHEET_NAMESPACE} xmlns:r="{RELATION}"><sheets>'
        part("xl/workbook.xml", opening, listed, "</sheets></workbook>")
        shared = (f"<si><t>{text}</t></si>" for text in texts)
        part("xl/sharedStrings.xml", f"<sst {SHEET_NAMESPACE}>", shared, "</sst>")
        for name, rows in sheets.items():
            opening = f"<worksheet {SHEET_NAMESPACE}><sheetData>"
            part(f"xl/{targets[name]}", opening, rows, "</sheetData></worksheet>")


def write_tiny_encoder(folder: str) -> None:
    """Saves an untrained BERT that knows WORDS. This imports torch, so it runs in a child."""
    import transformers

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase, *WORDS]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    config = transformers.BertConfig(
        vocab_size=len(tokens),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    transformers.set_seed(0)
    transformers.BertModel(config).save_pretrained(folder)


if __name__ == "__main__":
    write_tiny_encoder(sys.argv[1])
