"""Tasks and actions for the tests of `mtrl/code-edit`."""

from mtrl.chat.actions import answer_text, call_text

DONE, RUN = answer_text("Done."), call_text("run_tests", {})
SHOP = "def total(prices):\n    return max(prices)\n\n\ndef label(name):\n    return name\n"
VISIBLE = "from shop import total\n\n\ndef test_total():\n    assert total([3, 4]) == 7\n"
HIDDEN = VISIBLE + "\n\ndef test_more():\n    assert total([10, 20, 5]) == 35\n"


def edit(path, old, new):
    return call_text("edit_file", {"path": path, "old": old, "new": new})


def read(path, **more):
    return call_text("read_file", {"path": path, **more})


FIX = edit("shop.py", "max(", "sum(")


def write_task(folder, files=()):
    usual = {
        "request.md": "Make total add up the prices.",
        "repo/shop.py": SHOP,
        "repo/README.md": "A shop.\n",
        "repo/test_shop.py": VISIBLE,
        "solution/shop.py": SHOP.replace("max(", "sum("),
        "hidden/test_shop.py": HIDDEN,
    }
    for name, text in (usual | dict(files)).items():
        if text is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder
