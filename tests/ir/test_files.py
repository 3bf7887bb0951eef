import errno
import functools
import io
import json
import os
import pickle
import random
import shutil
import subprocess
import sys
import time
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from typer.testing import CliRunner

from onnxsmith import ir
from onnxsmith.cli import app
from onnxsmith.diagnostics import ModelFileError, OnnxsmithWarning

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, links or resource limits")


def model_of(op_type="Add", fill=1.0, size=1000):
    """(x op fill) op 2*fill"""
    graph = ir.Graph([value := ir.Value("x", ir.DataType.FLOAT, (size,))])
    for index in (1, 2):
        weight = ir.constant(np.broadcast_to(np.float32(fill * index), size), name=f"w{index}")
        graph.append(node := ir.Node("", op_type, [value, weight]))
        value = node.outputs[0]
    value.name, value.type, graph.outputs = "y", graph.inputs[0].type, [value]
    return ir.Model(graph, opset_imports={"": 20})


def result(path):
    return onnxruntime.InferenceSession(path).run(None, {"x": np.ones(1000, "f")})[0][-1]


def names(folder):
    return sorted(os.listdir(folder))


@pytest.mark.parametrize(
    ("options", "data"),
    [
        ({}, []),
        ({"external_data": True}, ["mö del.onnx.data"]),
        ({"external_data": "w.bin"}, ["w.bin"]),
        ({"max_shard_bytes": 5000}, [f"mö del.onnx.data-0000{i}-of-00002" for i in (1, 2)]),
    ],
)
@posix
def test_saving_and_saving_over_the_loaded_file(tmp_path, options, data):
    path = tmp_path / "mö del.onnx"
    ir.save(model_of(), path, **options)
    path.chmod(0o640)
    loaded = ir.load(path)
    ir.save(model_of("Mul", 5), path, **options)
    assert result(path) == 50
    ir.save(loaded, path, **options)
    onnx.checker.check_model(path, full_check=True)
    assert result(path) == 4
    assert names(tmp_path) == [path.name, *data]
    assert path.stat().st_mode & 0o777 == 0o640


def test_streamed_bytes_are_those_of_protobuf():
    model = model_of(size=1_500_000)
    model.graph.initializers = [ir.constant(np.arange(90_000, dtype="f").reshape(300, -1).T)]
    ir.save(model, file := io.BytesIO())
    assert file.getvalue() == ir.to_proto(model).SerializeToString()


def test_large_external_tensors_are_aligned(tmp_path):
    ir.save(model_of(size=300_001), tmp_path / "m.onnx", external_data=True)
    second = onnx.load(tmp_path / "m.onnx", load_external_data=False).graph.initializer[1]
    assert int(second.external_data[1].value) == 19 * 65536


def test_a_model_that_one_file_cannot_hold_gets_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxsmith.ir.io.layout.MAX_PROTO_BYTES", 5000)
    ir.save(model_of(), tmp_path / "m.onnx")
    assert (names(tmp_path), result(tmp_path / "m.onnx")) == (["m.onnx", "m.onnx.data"], 4)
    with pytest.raises(ModelFileError, match="2 GB"):
        ir.save(model_of(), tmp_path / "n.onnx", external_data=False)


@pytest.mark.parametrize("place", ["raw_data", "float_data", "Constant", "subgraph", "external"])
def test_weights_are_neither_read_nor_held(tmp_path, place):
    array = np.arange(1_000_000, dtype="f")
    weight = numpy_helper.from_array(array, "w")
    if place == "float_data":
        weight = helper.make_tensor("w", 1, array.shape, array)
    graph = helper.make_graph([], "g", [], [], [weight])
    if place in ("Constant", "subgraph"):
        node = helper.make_node(place, [], ["y"], value=weight if place == "Constant" else graph)
        graph = helper.make_graph([node], "outer", [], [])
    proto, path = helper.make_model(graph), tmp_path / "m.onnx"
    onnx.save(proto, path, save_as_external_data=place == "external")
    tracemalloc.start()
    ir.save(ir.load(path), tmp_path / "n.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000
    assert array.tobytes() in (tmp_path / "n.onnx").read_bytes()


def test_a_failed_trial_leaves_the_destination_alone(tmp_path):
    path = tmp_path / "m.onnx"
    ir.save(model_of(), path, external_data=True)
    with pytest.raises(KeyError), ir.staged(model_of("Mul", 5), path, external_data=True) as trial:
        raise KeyError(float(result(trial)))
    assert (result(path), names(tmp_path)) == (4, ["m.onnx", "m.onnx.data"])


KILLER = """
import os, sys
from onnxsmith.ir import load, save
model, folder = load(sys.argv[1]), sys.argv[2]
for step in range(1, 41):
    if os.fork():
        os.wait()
        continue
    events = iter(range(1, 1000))
    def die(event, arguments):
        if event in ("open", "os.rename", "os.link", "os.remove") and next(events) == step:
            os._exit(1)
    sys.addaudithook(die)
    save(model, os.path.join(folder, str(step), "m.onnx"), max_shard_bytes=int(sys.argv[3]))
    os._exit(0)
"""


@posix
@pytest.mark.parametrize("shard", [5000, 50_000])
def test_a_kill_at_any_step_leaves_the_old_model_or_the_new(tmp_path, shard):
    ir.save(model_of("Mul", 5), tmp_path / "new.onnx")
    paths = [tmp_path / str(step) / "m.onnx" for step in range(1, 41)]
    for path in paths:
        path.parent.mkdir()
        ir.save(model_of(), path, max_shard_bytes=shard)
    before = names(paths[-1].parent)
    subprocess.run(
        [sys.executable, "-c", KILLER, tmp_path / "new.onnx", tmp_path, str(shard)], check=True
    )
    results = [result(path) for path in paths]
    assert (set(results), results) == ({4, 50}, sorted(results))
    assert names(paths[-1].parent) == before
    for path in paths:  # the next save clears what the killed one left
        ir.save(model_of(), path, max_shard_bytes=shard)
        assert names(path.parent) == before


@pytest.mark.parametrize("failing", range(7))
@pytest.mark.parametrize("links", [True, False])
def test_a_full_disk_at_any_step_leaves_a_whole_model(tmp_path, monkeypatch, failing, links):
    path, steps = tmp_path / "m.onnx", iter(range(100))
    ir.save(model_of(), path, external_data=True)

    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    def sometimes(function):
        return lambda *arguments: (full if next(steps) == failing else function)(*arguments)

    monkeypatch.setattr(os, "replace", sometimes(os.replace))
    monkeypatch.setattr(ir.io.saving, "write_pieces", sometimes(ir.io.saving.write_pieces))
    if not links:
        monkeypatch.setattr(os, "link", full)
    try:
        ir.save(model_of("Mul", 5), path, external_data=True)
    except ModelFileError as error:
        assert "No space left" in str(error)
    assert result(path) == (4 if failing < 5 else 50)
    assert failing >= 5 or names(tmp_path) == ["m.onnx", "m.onnx.data"]


@posix
@pytest.mark.parametrize("move", [os.rename, os.link, shutil.copy])
@pytest.mark.parametrize("old_name", ["old.onnx", "old.bak"])
def test_a_moved_input_keeps_its_weights(tmp_path, move, old_name):
    path, old = tmp_path / "m.onnx", tmp_path / old_name
    ir.save(model_of(), path, external_data=True)
    move(path, old)
    ir.load(old)
    for _ in range(2):
        with pytest.warns(OnnxsmithWarning, match=r"go to m\.onnx\.1\.data"):
            ir.save(model_of("Mul", 5), path, external_data=True)
    for destination, data in [(path, "m.onnx.data"), (tmp_path / "m.onnx.data", None)]:
        with pytest.raises(ModelFileError, match="holds the weights of"):
            ir.save(model_of("Mul", 5), destination, external_data=data)
    assert (result(old), result(path)) == (4, 50)
    assert names(tmp_path) == ["m.onnx", "m.onnx.1.data", "m.onnx.data", old_name]


@posix
def test_links_to_models_and_to_their_data(tmp_path):
    path, old = tmp_path / "m.onnx", tmp_path / "old.onnx"
    ir.save(model_of(), path, external_data=True)
    (tmp_path / "latest.onnx").symlink_to(path)  # follows the save, so it holds nothing back
    ir.save(model_of(), path, external_data=True)
    assert names(tmp_path) == ["latest.onnx", "m.onnx", "m.onnx.data"]
    path.rename(old)
    path.symlink_to(old)
    (tmp_path / "here").symlink_to(tmp_path)
    with pytest.warns(OnnxsmithWarning):
        ir.save(model_of("Mul", 5), tmp_path / "here" / "m.onnx", external_data=True)
    assert (result(old), result(path)) == (4, 50)


@pytest.mark.filterwarnings("error")
def test_the_command_spares_a_moved_input_and_warns_once(tmp_path):
    path, old = tmp_path / "m.onnx", tmp_path / "old.onnx"
    ir.save(model_of(), path, external_data=True)
    path.rename(old)
    weights = (tmp_path / "m.onnx.data").read_bytes()
    run = CliRunner().invoke(app, ["optimize", str(old), str(path), "--external-data"])
    assert (run.exit_code, run.output.count("data-in-use")) == (0, 1)
    assert (tmp_path / "m.onnx.data").read_bytes() == weights
    assert result(old) == result(path) == 4


def test_two_writers_never_mix_graph_and_weights(tmp_path, monkeypatch):
    delays, replace = random.Random(0), os.replace

    def slow_replace(source, target):
        replace(source, target)
        time.sleep(delays.random() / 200)

    monkeypatch.setattr(os, "replace", slow_replace)
    models = [model_of(), model_of("Mul", 5)]
    with ThreadPoolExecutor(2) as pool:
        for turn in range(40):
            save = functools.partial(ir.save, external_data=True)
            path = tmp_path / f"{turn // 2}.onnx"  # a new file, then one that exists
            list(pool.map(save, models, [path, path]))
            assert result(path) in (4, 50)
    assert len(names(tmp_path)) == 40


@posix
def test_each_file_keeps_its_own_permissions(tmp_path):
    modes = {tmp_path / "m.onnx": 0o644, tmp_path / "m.onnx.data": 0o600}
    ir.save(model_of(), tmp_path / "m.onnx", external_data=True)
    for path, mode in modes.items():
        path.chmod(mode)
    ir.save(model_of(), tmp_path / "m.onnx", external_data=True)
    assert {path: path.stat().st_mode & 0o777 for path in modes} == modes


def test_a_save_clears_neither_a_live_writers_files_nor_lookalikes(tmp_path):
    others = [".onnxsmith-mine.tmp", "onnxsmith-notes.data"]
    (tmp_path / others[0]).mkdir()
    (tmp_path / others[1]).touch()
    with ir.staged(model_of("Mul", 5), path := tmp_path / "m.onnx", external_data=True):
        ir.save(model_of(), path, external_data=True)
    assert result(path) == 50
    assert names(tmp_path) == sorted([*others, "m.onnx", "m.onnx.data"])


def test_a_failure_in_the_writing_thread_is_raised():
    class Full(io.BytesIO):
        def write(self, data):
            if self.tell() > 5_000_000:
                raise OSError(errno.ENOSPC, "full")
            return super().write(data)

    with pytest.raises(OSError, match="full"):
        ir.save(model_of(size=3_000_000), Full())


def test_a_file_rewritten_by_another_program_is_noticed(tmp_path):
    ir.save(model_of(size=5000), path := tmp_path / "m.onnx")
    loaded = ir.load(path)
    with path.open("ab") as file:
        file.write(b"more")
    with pytest.raises(ModelFileError, match="has changed"):
        ir.to_proto(loaded)


def with_external(folder, **entries):
    proto = ir.to_proto(model_of())
    weight = proto.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        weight.external_data.add(key=key, value=value)
    (folder / "m.onnx").write_bytes(proto.SerializeToString())
    return folder / "m.onnx"


@posix
@pytest.mark.parametrize(
    "location", ["../w", "..\\w", "a/../../w", "{}/w", "C:w", "link", "up/w", ""]
)
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    (folder := tmp_path / "model").mkdir()
    (tmp_path / "w").write_bytes(bytes(4000))
    (folder / "link").symlink_to(tmp_path / "w")
    (folder / "up").symlink_to(tmp_path)
    with pytest.raises(ModelFileError, match="not a file inside the model's folder"):
        ir.load(with_external(folder, location=location.format(tmp_path)))


@pytest.mark.parametrize("location", ["sub/w", "./sub/w", "sub\\w"])
def test_offset_and_length_are_optional(tmp_path, location):
    (tmp_path / "sub").mkdir()
    np.full(1000, 7, "f").tofile(tmp_path / "sub" / "w")
    model = ir.load(with_external(tmp_path, location=location))
    assert set(model.graph.initializers[0].const_value.numpy()) == {7}


@pytest.mark.parametrize(
    ("entries", "message"),
    [({"offset": "8"}, "truncated"), ({"offset": "-8"}, "offset"), ({"length": "8"}, "4000 bytes")],
)
def test_external_data_of_the_wrong_extent_is_refused(tmp_path, entries, message):
    (tmp_path / "w").write_bytes(bytes(4000))
    with pytest.raises(ModelFileError, match=message):
        ir.load(with_external(tmp_path, location="w", **entries))


def test_missing_external_data_loads_but_is_not_saved(tmp_path):
    model = ir.load(with_external(tmp_path, location="gone.bin"))
    assert not model.graph.initializers[0].const_value.available
    assert ir.to_proto(model).graph.initializer[0].external_data[0].value == "gone.bin"
    with pytest.raises(ModelFileError, match=r"gone\.bin"):
        ir.save(model, tmp_path / "n.onnx")
    assert names(tmp_path) == ["m.onnx"]


@posix
@pytest.mark.parametrize("store", ["models--a--b/blobs", "blobs/ab"])
def test_a_hugging_face_cache_loads_and_is_not_written_through(tmp_path, store):
    (snapshot := tmp_path / "models--a--b/snapshots/123/onnx").mkdir(parents=True)
    (tmp_path / store).mkdir(parents=True)
    ir.save(model_of(), snapshot / "m.onnx", external_data=True)
    link = snapshot / "m.onnx.data"
    link.symlink_to(blob := shutil.move(link, tmp_path / store / "hash"))
    ir.save(ir.load(snapshot / "m.onnx"), tmp_path / "copy.onnx")
    assert result(tmp_path / "copy.onnx") == 4
    ir.save(model_of(fill=9), snapshot / "m.onnx", external_data=True)
    assert np.fromfile(blob, "f")[0] == 1


@posix
def test_a_file_for_each_tensor_holds_few_descriptors(tmp_path):
    weights = [numpy_helper.from_array(np.full(2000, i, "f"), f"w{i}") for i in range(300)]
    proto = helper.make_model(helper.make_graph([], "g", [], [], weights))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    before = len(os.listdir("/dev/fd"))
    model = ir.load(tmp_path / "m.onnx")
    assert [value.const_value.numpy()[0] for value in model.graph.initializers] == list(range(300))
    assert len(os.listdir("/dev/fd")) < before + 70


def checkpoint():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("model/data.pkl", b"")
    return file.getvalue()


NOT_MODELS = {
    "empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "PyTorch checkpoint": checkpoint(),
    "pickle": pickle.dumps({"a": 1}),
    "safetensors": (8).to_bytes(8, "little") + b'{"a": 1}',
    "web page": b"\n<!DOCTYPE html><html></html>",
    "suffix .onnxtxt": ir.to_text(model_of(size=1)).encode(),
    "not an ONNX model": numpy_helper.from_array(np.ones((3, 3))).SerializeToString(),
}


@pytest.mark.parametrize("kind", NOT_MODELS)
def test_other_files_are_named_for_what_they_are(tmp_path, kind):
    (tmp_path / "m.onnx").write_bytes(NOT_MODELS[kind])
    with pytest.raises(ModelFileError, match=kind):
        ir.load(tmp_path / "m.onnx")


def test_an_empty_text_file_is_called_empty(tmp_path):
    (tmp_path / "m.onnxtxt").touch()
    with pytest.raises(ModelFileError, match="is empty"):
        ir.load(tmp_path / "m.onnxtxt")


def test_a_file_cut_anywhere_is_called_truncated(tmp_path):
    data = ir.to_proto(model_of(size=260)).SerializeToString()
    for length in [*range(1, len(data), 29), *range(len(data) - 10, len(data))]:
        (path := tmp_path / f"{length}.onnx").write_bytes(data[:length])
        with pytest.raises(ModelFileError, match="truncated"):
            ir.load(path)


def test_a_declared_size_past_the_limit_is_refused(tmp_path):
    proto = ir.to_proto(model_of())
    proto.graph.initializer[0].dims.append(1 << 50)
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(ModelFileError, match="limit-exceeded"):
        ir.load(tmp_path / "m.onnx")


def test_names_that_are_not_utf8_are_escaped(tmp_path):
    data = ir.to_proto(model_of()).SerializeToString().replace(b"w1", b"w\xe9")
    (tmp_path / "m.onnx").write_bytes(data)
    ir.save(model := ir.load(tmp_path / "m.onnx"), tmp_path / "n.onnx")
    assert (model.graph.initializers[0].name, result(tmp_path / "n.onnx")) == ("w\\xe9", 4)


@pytest.mark.parametrize("suffix", [".onnxtxt", ".textproto", ".json"])
@pytest.mark.filterwarnings("ignore:The onnxtxt format")
def test_text_formats(tmp_path, suffix):
    with ir.staged(model_of(), path := tmp_path / f"m{suffix}") as trial:
        assert result(trial) == 4
    assert len(onnx.load(path).graph.node) == 2
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    ir.save(ir.load(path), tmp_path / "m.onnx")
    assert result(tmp_path / "m.onnx") == 4


def test_paths_that_cannot_be_used(tmp_path):
    for path in (tmp_path, tmp_path / "no" / "m.onnx"):
        with pytest.raises(ModelFileError, match="cannot read"):
            ir.load(path)
        with pytest.raises(ModelFileError, match="cannot write"):
            ir.save(model_of(), path)
    for name in ("m.onnx", "../w"):
        with pytest.raises(ModelFileError, match="plain file name"):
            ir.save(model_of(), tmp_path / "m.onnx", external_data=name)


def test_inspect(tmp_path):
    model = model_of()
    model.graph.inputs[0].name = "[bold]x"
    ir.save(model, path := tmp_path / "m.onnx", external_data=True)
    (tmp_path / "m.onnx.data").unlink()
    text = CliRunner().invoke(app, ["inspect", str(path)]).output
    assert "[bold]x  f32[1000]" in text and "the external data of 2 tensors" in text
    summary = json.loads(CliRunner().invoke(app, ["inspect", str(path), "--json"]).output)
    assert (summary["operators"], summary["weight_bytes"]) == ({"Add": 2}, 8000)
    assert summary["outputs"] == [
        {"name": "y", "type": "f32[1000]", "dtype": "float", "shape": [1000]}
    ]
