"""Files mean to us what they mean to kubectl."""

import json
import subprocess

import pytest

from gpuslice.formats.sharing_config import parse_config
from gpuslice.formats.sharing_document import ConfigError
from gpuslice.formats.yaml_reader import YamlError, load_documents

HEAD = "apiVersion: v1\nkind: Sample\nmetadata: {name: sample}\n"
JSON = '{"apiVersion": "v1", "kind": "Sample", "metadata": {"name": "sample"}, "v": %s}'


def sample(value):
    return f"{HEAD}v: {value}\n"


# Each file, and the `v` of each of its objects.
FILES = {
    "tab-before-comment": (sample("a\t# why"), ["a"]),
    "tab-after-colon": (f"{HEAD}v:\ta\tb\t\n", ["a\tb"]),
    "booleans": (sample("[y, N, on, Off, tRUE, 'y']"), [[True, False, True, False, "tRUE", "y"]]),
    "numbers": (
        sample("[010, 0o10, 0x1F, 1_000, 1e3, 2.0, .5, 09]"),
        [[8, 8, 31, 1000, 1000, 2, 0.5, 9]],
    ),
    "not-numbers": (
        sample("[1:30, =, 2024-13-45, 0x_, 1e999, ._]"),
        [["1:30", "=", "2024-13-45", "0x_", "1e999", "._"]],
    ),
    "no-last-newline": (f"{HEAD}v: |\n  a", ["a\n"]),
    "dates": (sample("2024-01-02"), ["2024-01-02"]),
    "keys": (sample("{80: a, true: b, y: c, 1.5: d}"), [{"80": "a", "true": "c", "1.5": "d"}]),
    "tags": (
        sample("[!Ref x, !!str 1, !!int '2', !!binary aGk=, !!set {a}]"),
        [["x", "1", 2, "hi", {"a": None}]],
    ),
    "anchor-twice": (sample("[&a 1, *a, &a 2, *a]"), [[1, 1, 2, 2]]),
    "merges": (
        sample("{a: 0, <<: [{a: 1, b: 1}, {b: 2, c: 2}], c: 3}"),
        [{"a": 1, "b": 1, "c": 3}],
    ),
    "escaped-quote": (
        sample(r"""["it\'s", 'C:\', "\\'", a\'b]"""),
        [["it's", "C:\\", "\\'", "a\\'b"]],
    ),
    "last-colon": (sample("[a:, 'b:]', c:]"), [["a:", "b:]", "c:"]]),
    "separators": (f"---\t\n{sample(1)}---#one\n\ufeff{sample(2)}--- # two\n", [1, 2]),
    "latin-1": (sample("a # caf\xe9").encode("latin-1"), ["a"]),
    "utf-16": (sample("\xe9").replace("\n", "\r\n").encode("utf-16"), ["\xe9"]),
    "json-emoji": (JSON % r'"\ud83d\ude80 \ud83d"', ["\U0001f680 \ufffd"]),
    "json-controls": (JSON % '"\x7f\x85"', ["\x7f\x85"]),
    "json-long-key": (JSON % f'{{"{"k" * 2000}"\n:1e2}}', [{"k" * 2000: 100}]),
    "json-stream": (f"\t{JSON % 1}{JSON % 2}\n\t{JSON % 3}\n\t\n", [1, 2, 3]),
    "json-then-yaml": (f"{JSON % 1}\n---\n{sample(2)}", [1, 2]),
    "flow-yaml": (JSON % "[a,], # not JSON\n", [["a"]]),
}


def content_of(name):
    content = FILES[name][0]
    return content if isinstance(content, bytes) else content.encode()


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_read(name):
    values = [document["v"] for document in load_documents(content_of(name)) if document]
    assert json.dumps(values) == json.dumps(FILES[name][1])


def test_kubectl_reads_the_same(control_plane, tmp_path):
    for name in FILES:
        (tmp_path / f"{name}.yaml").write_bytes(content_of(name))
    kubectl = [control_plane.binaries / "kubectl", f"--kubeconfig={control_plane.kubeconfig}"]
    show = ["label", "--local", "-f", tmp_path, "a=b", "-o", r'jsonpath={@}{"\n"}']
    lines = subprocess.run([*kubectl, *show], capture_output=True, check=True).stdout.splitlines()
    names = sorted(FILES, key="{}.yaml".format)
    assert [json.loads(line)["v"] for line in lines] == [v for n in names for v in FILES[n][1]]


LAUGHS = "a0: &a0 [x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
MERGES = LAUGHS.replace("[x]", "{x: 1}").replace(" [*", " {<<: [*").replace("]\n", "]}\n")
CHAIN = "a0: &a0 x\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 99))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: b\n c: [", "line 2: not valid YAML"),
        ('{"a": 1}\n\n---\na: b\n c: [', "line 5: not valid YAML"),
        ("\xe9: b\nc: \0", "line 2: .* a control character"),
        ("\xe9:\n\tb: c", "line 2: .* not tabs"),
        ("```yaml", "line 1: .* found '`'"),
        ("a: !!bool Pod", "'Pod' is no !!bool"),
        ("a: !!int ''", "'' is no !!int"),
        ("a: !!float x", "'x' is no !!float"),
        ("a: !!binary \xe9", "is not base64"),
        ("a: .nan", "put it in quotes"),
        ('a: "\\ud83d"', "invalid Unicode"),
        ("~: a", "a key must be text"),
        ("name: {{ .Values.name }}", "render it first"),
        ("<<: a", "can merge only mappings"),
        ("a: &a 1\n---\nb: *a", r"line 3: the alias \*a has no anchor"),
        ("a: &a [*a]", "&a contains or merges itself"),
        ("[" * 5000, "nested deeper than 64"),
        ('{"a":' * 65 + "1" + "}" * 65, "nested deeper than 64"),
        ('{"a":' * 100_000, "nested deeper than 64"),
        (CHAIN, "nested deeper than 64"),
        (LAUGHS, "more than 500,000 values"),
        (MERGES, "more than 500,000 values"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 20_000}]", "expand to more than 32MiB"),
    ],
    ids=lambda text: repr(text[:20]),
)
def test_a_bad_file_is_refused_with_its_cause(text, cause):
    with pytest.raises(YamlError, match=cause):
        load_documents(text.encode())


def test_the_values_of_json_are_counted_too(monkeypatch):
    monkeypatch.setattr("gpuslice.formats.yaml_reader.MAX_VALUES", 100)
    with pytest.raises(YamlError, match="more than 100 values"):
        load_documents(json.dumps({"a": [0] * 100}).encode())


def test_a_number_of_any_length_is_text():
    digits = "9" * 10_000
    assert load_documents(f'{{"a": {digits}}}\n---\n{digits}'.encode()) == [{"a": digits}, digits]


def test_merge_keys_cannot_multiply_a_sharing_config():
    keys = ", ".join(f"k{number}: 1" for number in range(4000))
    levels = "".join(f"m{n + 1}: &m{n + 1} {{<<: [*m{n}, *m{n}, *m{n}]}}\n" for n in range(5))
    with pytest.raises(ConfigError, match="expand to more than 128KiB"):
        parse_config(f"m0: &m0 {{{keys}}}\n{levels}flags: *m5".encode())
