"""XML parsing for the VOC and CVAT readers."""

import re
from pathlib import Path

from lxml import etree

from utils.data.file_index import read_probe
from utils.errors import UserError
from utils.files import read_bytes, read_text

_DECLARED_ENCODING = re.compile(rb"\s*<\?xml[^>]*encoding")
_COMMENT = re.compile(rb"<!--.*?-->", re.DOTALL)
_FIRST_TAG = re.compile(rb"<(?:[\w.-]+:)?([A-Za-z_][\w.-]*)[\s/>]")


def read_xml(path: Path, encoding: str, max_bytes: int) -> etree._Element:
    """Return the root element of an XML file, whose own encoding declaration overrides `encoding`.

    Entities are not expanded, so no other file is read.
    """
    content = read_bytes(path, max_bytes).lstrip(b" \t\r\n")
    override = None
    if encoding != "utf-8" and not _DECLARED_ENCODING.match(read_probe(path, 200)):
        content, override = read_text(path, encoding).lstrip().encode(), "utf-8"
    parser = etree.XMLParser(
        encoding=override, resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True
    )
    try:
        return etree.fromstring(content, parser)
    except etree.XMLSyntaxError as error:
        is_encoding_error = re.search("encoding|utf-8", error.msg, re.IGNORECASE)
        advice = ". Pass its encoding with --encoding, or correct its declaration" if is_encoding_error else ""
        raise UserError(f"{path}: is not valid XML: {error.msg}{advice}") from error


def find_root_tag(probe: bytes) -> str:
    """Return the lowercase name of the first element in the start of an XML file, or an empty string."""
    match = _FIRST_TAG.search(_COMMENT.sub(b"", probe))
    return match[1].decode().lower() if match else ""


def get_tag(element: etree._Element) -> str:
    """Return the lowercase name of `element`, without its namespace."""
    return str(element.tag).rpartition("}")[2].lower()


def get_children(element: etree._Element | None) -> dict[str, etree._Element]:
    """Return the direct children of `element` by `get_tag`."""
    return {} if element is None else {get_tag(child): child for child in element}


def get_text(children: dict[str, etree._Element], tag: str) -> str:
    """Return the stripped text of the child `tag`, or an empty string."""
    return (children[tag].text or "").strip() if tag in children else ""
