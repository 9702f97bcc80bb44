"""XML from anyone: read without entities, which could expand without bound or name other files."""

from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers.expat import ExpatError, ParserCreate

from sharding.errors import UserError
from sharding.importers.sheet import reading


def read_xml(path: Path, root: str, expected: str) -> Element:
    def refuse(*_: object) -> None:
        raise ExpatError("it declares entities, which are never expanded")

    # Expat itself stops at once on an error in a handler. ElementTree's parser would read on.
    builder, parser = TreeBuilder(), ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = builder.start, builder.end
    parser.CharacterDataHandler, parser.EntityDeclHandler = builder.data, refuse
    try:
        with reading(path):
            parser.Parse(Path(path).read_bytes(), True)
    except (ExpatError, ValueError, LookupError) as error:
        raise UserError(f"{path}: {error}. Give {expected}.") from None
    tree = builder.close()
    if tree.tag != root:
        raise UserError(f"{path} does not begin with <{root}>. Give {expected}.")
    return tree
