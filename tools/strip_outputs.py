"""Git's clean filter for notebooks: what comes in on stdin goes out without the traces of a run.

The file in the working tree is not touched. This uses the standard library alone, since it has to
work before there is an environment. `make git-filter` turns it on.
"""

import json
import sys

# What an editor notes about a run, or about how the notebook last looked on the screen.
CELL_TRACES = ("collapsed", "scrolled", "execution", "ExecuteTime", "papermill", "trusted")
CELL_DEFAULTS = {"editable": True, "slideshow": {"slide_type": ""}, "tags": [], "jupyter": {}}
NOTEBOOK_TRACES = ("widgets", "papermill", "vscode", "signature")
PYTHON = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


def strip(notebook):
    metadata = notebook["metadata"]
    for key in NOTEBOOK_TRACES:
        metadata.pop(key, None)
    if metadata.get("language_info", {}).get("name") == "python":
        metadata.update(PYTHON)  # not this machine's kernel and version
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            cell.update(outputs=[], execution_count=None)
        noted = cell.get("metadata", {})
        noted.get("jupyter", {}).pop("outputs_hidden", None)
        cell["metadata"] = {
            key: value
            for key, value in noted.items()
            if key not in CELL_TRACES and (key, value) not in CELL_DEFAULTS.items()
        }
    return notebook


def main():
    raw = sys.stdin.buffer.read()
    try:
        text = json.dumps(strip(json.loads(raw)), indent=1, sort_keys=True, ensure_ascii=False)
        raw = f"{text}\n".encode(errors="backslashreplace")
    except (ValueError, LookupError, TypeError, AttributeError):
        # Such as one with conflict markers. Refusing it would stop `git diff` in mid-merge.
        print("strip_outputs: not a readable notebook, so it is left as it is", file=sys.stderr)
    sys.stdout.buffer.write(raw)


if __name__ == "__main__":
    main()
