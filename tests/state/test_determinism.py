"""What a function lowers to, and its warnings, depend on neither threads nor folders."""

import _thread
import collections
import functools
import gc
import importlib
import itertools
import os
import queue
import random
import subprocess
import sys
import time
import types
import warnings

import jax
import numpy as np
import pytest
import torch
from support import close

from torch2jax import torch2jax, wrap_module
from torch2jax._observe import holders
from torch2jax._observe.origins import Origins
from torch2jax._observe.tracker import TensorTracker
from torch2jax.errors import ContractError, RandomnessWarning, StateWarning

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.host]
X = np.array([1.0, 3.0], np.float32)


def shared_class(body):
    """A class whose method uses the global `JOB`, so that no trial can give it a copy of that."""
    job = {"scale": 2.0, "loaded": 0, "calls": 0, "ready": False, "log": []}
    names = {"__name__": "job", "JOB": job, "time": time, "random": random, "np": np}
    exec(f"class Model:\n def __call__(self, x):\n  {body}", names)
    return names["Model"], job


def loader(job, every):
    """Work for a thread, which counts in `job` on one of `every` turns, and keeps the counts."""
    turns, counts = itertools.count(), []

    def load():
        if next(turns) % every == 0:
            job["loaded"] += 1
            counts.append(job["loaded"])

    return load, counts


@pytest.mark.parametrize("every", [1, 20])
def test_another_threads_counter_neither_stops_fusion_nor_is_undone(busy_thread, every):
    model, job = shared_class("time.sleep(0.003); return x * JOB['scale']")
    load, counts = loader(job, every)
    busy_thread(load)
    for _ in range(4):
        close(jax.jit(torch2jax(model(), fuse="strict"))(X), 2 * X)
    counts = list(counts)
    assert counts == list(range(1, len(counts) + 1))


@pytest.mark.parametrize(
    ("body", "label"),
    [
        ("JOB['calls'] += 1; return x * JOB['calls']", r"JOB\['calls'\]"),
        ("JOB['log'].extend([x, 1]); return x * len(JOB['log'])", r"JOB\['log'\]"),
        ("JOB['log'].append(1); return x * len(JOB['log'])", r"JOB\['log'\]"),
        ("y = x * JOB['ready']; JOB['ready'] = True; return y", r"JOB\['ready'\]"),
        ("Model.calls = getattr(Model, 'calls', 0) + 1; return x", r"Model\.calls"),
    ],
)
def test_its_own_change_is_found_and_undone_beside_another_threads(busy_thread, body, label):
    model, job = shared_class(f"time.sleep(0.003); {body}")
    busy_thread(loader(job, 1)[0])
    with pytest.warns(StateWarning, match=f"changes {label} from call to call"):
        jax.eval_shape(torch2jax(model()), X)
    with pytest.raises(ContractError, match=f"changes {label}"):
        jax.eval_shape(torch2jax(model(), fuse="strict"), X)
    assert (job["calls"], job["log"], job["ready"]) == (0, [], False)
    assert not hasattr(model, "calls")


def test_a_real_call_is_not_blamed_for_what_changed_before_it_too(busy_thread):
    model, job = shared_class("time.sleep(0.01); return x * JOB.get('absent', 2)")
    busy_thread(loader(job, 1)[0])
    f = torch2jax(model())
    with warnings.catch_warnings(record=True, action="always") as caught:
        close(jax.jit(f)(X), 2 * X)
    assert not [w for w in caught if "from call to call" in str(w.message)]


def test_a_counter_that_both_threads_advance_is_named(busy_thread):
    model, job = shared_class("time.sleep(0.003); JOB['loaded'] += 1; return x")
    busy_thread(loader(job, 1)[0])
    with pytest.warns(StateWarning, match=r"JOB\['loaded'\]"):
        jax.eval_shape(torch2jax(model()), X)
    with warnings.catch_warnings(action="ignore"), pytest.raises(ContractError, match="loaded"):
        jax.eval_shape(torch2jax(model(), fuse="strict"), X)


@pytest.mark.parametrize("every", [1, 40])
def test_a_counter_that_it_only_reads_is_neither_blamed_on_it_nor_undone(busy_thread, every):
    model, job = shared_class("time.sleep(0.1); return x * (JOB['loaded'] >= 0)")
    load, counts = loader(job, every)
    busy_thread(load)
    jax.eval_shape(torch2jax(model()), X)
    counts = list(counts)
    assert counts == list(range(1, len(counts) + 1))


def test_a_setting_that_another_thread_changes_during_the_trial_stands(busy_thread):
    model, job = shared_class("JOB['turn'](); return x * JOB['scale']")
    requests = queue.Queue()
    job["turn"] = lambda: requests.put(None) or requests.join()

    def set_once():
        if not requests.empty():
            if next(turns) == 0:
                job["scale"] = 5.0
            requests.get()
            requests.task_done()

    turns = itertools.count()
    busy_thread(set_once)
    close(jax.jit(torch2jax(model()))(X), 5 * X)


def test_another_threads_array_gives_no_warning(busy_thread):
    model, job = shared_class("time.sleep(0.01); return x * JOB['scale']")
    job["batch"] = batch = np.zeros(1 << 18)
    busy_thread(lambda: np.add(batch, 1, out=batch))
    f = torch2jax(model())
    close(jax.jit(lambda x: f(f(x)))(X), 4 * X)


def test_state_under_a_computed_key_is_named_beside_another_thread(busy_thread):
    model, job = shared_class("JOB[f'n{len(x)}'] += 1; return x * JOB['scale'] * JOB[f'n{len(x)}']")
    job["n2"] = 0
    busy_thread(lambda: None)
    with pytest.warns(StateWarning, match=r"changes JOB\['n2'\]"):
        jax.eval_shape(torch2jax(model()), X)


@pytest.mark.parametrize(
    ("draw", "name"), [("random.random", "Python's random"), ("np.random.rand", "numpy.random")]
)
def test_a_draw_that_seldom_matters_is_noticed_beside_another_thread(busy_thread, draw, name):
    model, _ = shared_class(f"return x * ({draw}() < 2)")
    busy_thread(lambda: None)
    with pytest.warns(RandomnessWarning, match=name):
        torch2jax(model())(X)


def test_another_threads_draws_are_neither_blamed_on_it_nor_undone(busy_thread):
    model, job = shared_class("JOB['turn'](); return x * JOB['scale'] if x.ndim else x.sample()")
    requests, draws = queue.Queue(), []
    job["turn"] = lambda: requests.put(None) or requests.join()

    def draw():  # Only while the function runs, so that no timing could tell the two apart.
        if not requests.empty():
            draws.append((requests.get(), np.random.rand(), random.random()))
            requests.task_done()

    busy_thread(draw)
    f = torch2jax(model(), fuse="strict")
    close(jax.jit(f)(X), 2 * X)
    assert len(set(draws)) == len(draws) > 1


CHILD = """
import hashlib, sys, threading, time, warnings
import jax, numpy as np, torch
from torch2jax import torch2jax

JOB = {"scale": 2.0, "loaded": 0, "recent": [None]}

class Model:
    def __call__(self, x):
        self.last = x * JOB["scale"]
        return self.last.sum()

def load(pause=float(sys.argv[1])):
    while not done.is_set():
        JOB["loaded"] += 1
        JOB["recent"][0] = np.random.rand()
        if pause:
            time.sleep(pause)

warnings.simplefilter("error")
done = threading.Event()
threading.Thread(target=load, daemon=True).start()
for fuse in (False, True):
    f = torch2jax(Model(), fuse=fuse)
    for size in (2, 3):
        x = np.random.rand(size).astype("f4")
        for g in (f, jax.grad(f)):
            text = jax.jit(g).lower(x).as_text()
            print("custom_call" in text, hashlib.sha256(text.encode()).hexdigest())
        jax.jit(f)(x).block_until_ready()
done.set()
"""


@pytest.mark.slow
def test_two_processes_lower_the_same_programs_while_their_threads_are_busy():
    def lowered(pause):
        done = subprocess.run([sys.executable, "-c", CHILD, pause], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    first = lowered("0.0002")
    assert [line.split()[0] for line in first] == ["True"] * 4 + ["False"] * 4
    assert first == lowered("0.02")


@pytest.mark.parametrize("folder", ["src", "site-packages"])
@pytest.mark.parametrize("is_called_through_module", [False, True])
def test_the_folder_of_a_file(folder, is_called_through_module, tmp_path, monkeypatch):
    (place := tmp_path / folder).mkdir()
    (place / "scaling.py").write_text('CONFIG = {"scale": 2.0}\nf = lambda x: x * CONFIG["scale"]')
    monkeypatch.syspath_prepend(place)
    module = importlib.import_module("scaling")
    del sys.modules["scaling"]
    f = torch2jax((lambda x: module.f(x)) if is_called_through_module else module.f, fuse=True)
    close(f(X), 2 * X)
    module.CONFIG["scale"] = 5.0
    close(f(X), 5 * X)


@pytest.mark.parametrize("base", [object, torch.nn.Module])
def test_tracing_does_not_look_inside_an_unread_dataset(base, monkeypatch):
    class Experiment(base):
        def loss(self, x):
            return x.square().sum()

    def objects_read(records):
        experiment, read, original = Experiment(), [], holders.read
        experiment.records = records
        with monkeypatch.context() as patch:
            patch.setattr(holders, "read", lambda value: read.append(1) or original(value))
            close(jax.jit(torch2jax(experiment.loss))(X), 10.0)
        return len(read)

    records, without = [{"ids": [i]} for i in range(10_000)], objects_read([])
    assert objects_read(records) <= without + 5
    assert objects_read({i: records[i::100] for i in range(100)}) <= without + 5 * 100
    episodes = [types.SimpleNamespace(steps=records[i::100]) for i in range(100)]
    assert objects_read(episodes) <= without + 5 * 100


@pytest.mark.parametrize("kind", [list, functools.partial(collections.deque, maxlen=5000)])
def test_a_long_buffer_that_another_thread_fills(busy_thread, kind):
    model, job = shared_class("return sum(x * (len(JOB['log']) > 0) for _ in range(50))")
    job["log"], numbers = kind(range(5000)), itertools.count(5000)
    busy_thread(lambda: job["log"].append(next(numbers)))
    jax.eval_shape(torch2jax(model()), X)
    assert set(np.diff(list(job["log"]))) == {1}


def test_a_push_that_moves_every_item_is_one_change_and_is_undone(busy_thread):
    busy_thread(lambda: None)
    model, job = shared_class("JOB['log'].append(x); return x + JOB['log'][0]")
    job["log"] = collections.deque(range(1000), maxlen=1000)
    with pytest.warns(StateWarning, match=r"changes JOB\['log'\]"):
        jax.eval_shape(torch2jax(model()), X)
    assert list(job["log"]) == list(range(1000))


@pytest.mark.parametrize("kind", [list, collections.deque])
@pytest.mark.parametrize("item", ["x", "{'row': x}", "'mine'"])
@pytest.mark.parametrize("most", [1, 1000])
def test_items_that_another_thread_appends_to_the_same_list_stay(busy_thread, kind, item, most):
    model, job = shared_class(f"JOB['log'].append({item}); JOB['turn'](); return x")
    job["log"], requests, theirs = kind(["old"]), queue.Queue(), []
    job["turn"] = lambda: requests.put(None) or requests.join()

    def append():
        if not requests.empty():
            if len(theirs) < most:
                theirs.append(f"theirs {len(theirs)}")
                job["log"].append(theirs[-1])
            requests.get()
            requests.task_done()

    busy_thread(append)
    with warnings.catch_warnings(record=True, action="always") as caught:
        jax.eval_shape(torch2jax(model()), X)
    assert [entry for entry in job["log"] if entry != "mine"] == ["old", *theirs]
    assert any("JOB['log'] changed during the trial" in str(w.message) for w in caught)


def test_an_append_to_an_unnamed_dataset_is_still_undone():
    box = types.SimpleNamespace(log_2=list(range(1000)))
    with pytest.warns(StateWarning, match="changes box.log_2"):
        jax.eval_shape(torch2jax(lambda x: getattr(box, f"log_{len(x)}").append(x) or x), X)
    assert box.log_2 == list(range(1000))


def test_a_modules_constants_are_tried_only_once():
    reader, writer = os.pipe()  # No trial can undo a write to a pipe.

    class Scaled(torch.nn.Linear):
        def forward(self, x):
            os.write(writer, b".")
            return super().forward(x * self.scale * self.gain)

    net = Scaled(2, 2)
    net.scale, net.gain = torch.ones(2), torch.ones(2)
    apply, params, state = wrap_module(net)
    runs = []
    for rows in (1, 2):
        jax.eval_shape(apply, params, state, np.ones((rows, 2), np.float32))
        runs.append(len(os.read(reader, 99)))
    os.close(reader)
    os.close(writer)
    assert runs[1] == 1


def test_a_fused_gradient_ignores_only_the_changes_that_it_does_not_read():
    model, job = shared_class("return (x * JOB['scale'] * JOB[f'gain_{len(x)}']).sum()")
    job["gain_2"] = 1.0
    f = torch2jax(model(), fuse="strict")
    for _ in range(10):  # To fuse it anew each time would end in a warning.
        job["loaded"] += 1
        close(f(X), 8.0)
    traced = jax.jit(jax.grad(f)).trace(X)
    job["loaded"] += 1
    close(traced.lower().compile()(X), np.full(2, 2.0))
    job["gain_2"] = 3.0
    close(f(X), 24.0)


def test_a_flag_in_another_python_module_is_undone_beside_another_thread(busy_thread):
    library = types.ModuleType("library")
    library.is_first, library.log = True, []

    def fn(x):
        y, library.is_first = x * library.is_first, False
        library.log.append(1)
        return y

    busy_thread(lambda: None)
    with pytest.warns(StateWarning, match=r"changes library\."):
        jax.eval_shape(torch2jax(fn), X)
    assert library.is_first and not library.log


def test_so_is_one_in_a_module_that_a_global_holds(busy_thread):
    library = types.ModuleType("library")
    library.is_first = True
    names = {"__name__": "job", "library": library}
    exec("def fn(x):\n y, library.is_first = x * library.is_first, False\n return y", names)
    busy_thread(lambda: None)
    with pytest.warns(StateWarning, match=r"changes library\.is_first"):
        jax.eval_shape(torch2jax(names["fn"]), X)
    assert library.is_first


def test_what_a_thread_keeps_on_a_module_changes_no_program(busy_thread):
    net = torch.nn.Linear(2, 2)
    net.batches, net.seen, net.noise = 0, dict.fromkeys(range(5000)), np.random.default_rng(0)

    def load():
        net.batches += 1
        net.seen[-net.batches] = net.noise.random()

    names = set()
    busy_thread(load)
    for _ in range(3):
        f = torch2jax(net, fuse="strict")
        close(jax.grad(lambda x, f=f: f(x).sum())(X), net.weight.detach().sum(0))
        names.add(jax.jit(torch2jax(net)).lower(X).as_text())
    assert len(names) == 1


def test_a_closure_with_one_of_cythons_functions_is_fused():
    fn = lambda x: x * np.random.default_rng(0).random()
    close(torch2jax(fn, fuse="strict")(X), fn(X))


@pytest.mark.parametrize(
    "body",
    [
        "JOB['ready'] = not JOB['ready']; return x * JOB['ready']",
        "JOB['log'].reverse(); return x * JOB['log'][0]",
        "log = getattr(Model, 'a' + str(1)); log.reverse(); return x * log[0]",
        "return x * getattr(Model, 'a' + str(1)).pop()",
    ],
)
def test_state_that_a_second_run_hides_or_only_results_show(busy_thread, body):
    model, job = shared_class(body)
    job["log"], model.a1 = [1, 2, 3], [1, 2, 3]
    busy_thread(lambda: None)
    with pytest.warns(StateWarning, match="from call to call"):
        jax.eval_shape(torch2jax(model()), X)
    assert (job["ready"], job["log"], model.a1) == (False, [1, 2, 3], [1, 2, 3])


def test_a_later_tensor_is_not_taken_for_one_that_the_run_has_freed():
    tracker, argument = TensorTracker(Origins(), None, None, ()), torch.ones(3)
    tracker.start([argument])
    assert tracker.is_derived(argument)
    del argument
    assert not any(map(tracker.is_derived, [torch.ones(3) for _ in range(1000)]))


@pytest.mark.parametrize("kind", [collections.OrderedDict, collections.defaultdict])
def test_a_dict_is_read_with_no_turn_for_another_thread(kind):
    cache, numbers = kind(), itertools.count(10_000)
    cache.update(dict.fromkeys(range(10_000)))

    def insert(*_):  # Other threads can run wherever the garbage collector runs Python code.
        cache[next(numbers)] = None

    gc.callbacks.append(insert)
    try:
        keys = holders.read(cache).keys
    finally:
        gc.callbacks.remove(insert)
    assert list(keys[:10_000]) == list(range(10_000))


@pytest.mark.parametrize("rows", [1, 300])
def test_a_fused_function_follows_a_long_table_under_a_computed_name(rows):
    class Model:
        def __call__(self, x):
            return x * getattr(self, f"{self.split}_scales")[-1][-1]

    model, table = Model(), [[1.0] * (6000 // rows) for _ in range(rows)]
    vars(model).update({"split": "train", "train_scales": table})
    f = torch2jax(model, fuse="strict")
    close(f(X), X)
    table[-1][-1] = 2.0
    close(f(X), 2 * X)


class Metered(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.options, self.meter = {"scale": 2.0, "steps": 0}, np.zeros(4)
        self.data, self.items = collections.deque(maxlen=4), set()

    def forward(self, x):
        return (x * self.options["scale"]).sum()

    def count(self):
        self.options["steps"] += 1
        self.meter[0] += 1
        self.data.append(torch.rand(2))
        self.items.add(self.options["steps"])


@pytest.mark.parametrize("fuse", [False, "strict"])
def test_what_a_thread_counts_beside_a_modules_settings_changes_no_program(busy_thread, fuse):
    def lowered():
        return jax.jit(jax.grad(torch2jax(net, fuse=fuse))).lower(X).as_text()

    net = Metered()
    alone = lowered()
    busy_thread(net.count)
    time.sleep(0.01)
    assert lowered() == alone
    close(jax.grad(torch2jax(net, fuse=fuse))(X), np.full(2, 2.0))


def test_a_fused_function_is_compiled_again_only_for_an_array_that_it_reads():
    net = Metered()
    net.gain = np.ones(2, np.float32)
    f = torch2jax(lambda x: net(x * torch.tensor(getattr(net, "ga" + "in"))), fuse="strict")
    for _ in range(10):  # To fuse it anew each time would end in a warning.
        net.meter[0] += 1
        close(f(X), 8.0)
    net.gain[1] = 2.0
    close(f(X), 14.0)


def test_a_dataset_under_a_common_name_or_in_a_config_is_not_read(monkeypatch):
    net, read, original = Metered(), [], holders.read
    net.data = net.options["corpus"] = [{"ids": [i]} for i in range(10_000)]
    monkeypatch.setattr(holders, "read", lambda value: read.append(1) or original(value))
    close(jax.jit(torch2jax(net))(X), 8.0)
    assert len(read) < 1000


def test_state_inside_a_long_list_under_a_computed_key_is_found():
    tables = {"n2": [[0] for _ in range(300)]}

    def fn(x):
        tables[f"n{len(x)}"][299][0] += 1
        return x

    with pytest.warns(StateWarning, match="from call to call"):
        jax.eval_shape(torch2jax(fn), X)
    assert tables["n2"][299] == [0]


def seeding_on_request(busy_thread):
    """A function that waits while another thread seeds torch, as a dataset may for each item."""
    requests, seeds = queue.Queue(), itertools.count(100)

    def seed():
        if not requests.empty():
            torch.manual_seed(requests.get() or next(seeds))
            requests.task_done()

    busy_thread(seed)
    return lambda: requests.put(None) or requests.join()


def test_another_threads_seed_changes_no_keyed_draw(busy_thread):
    key, ones, wait = jax.random.key(0), np.ones(64, np.float32), lambda: None
    f = torch2jax(lambda x: wait() or torch.nn.functional.dropout(x))
    expected, wait = f(ones, rng=key), seeding_on_request(busy_thread)
    close([f(ones, rng=key) for _ in range(4)], [expected] * 4)


def test_another_threads_seed_is_neither_undone_nor_taken_for_the_functions(busy_thread):
    wait = seeding_on_request(busy_thread)
    torch.rand(1)
    with pytest.warns(RandomnessWarning, match="without rng="):
        jax.eval_shape(torch2jax(lambda x: wait() or x * torch.rand(2)), X)
    assert 100 <= torch.initial_seed() < 200


def test_its_own_seed_is_undone_beside_another_thread(busy_thread):
    def fn(x):
        torch.manual_seed(7)
        return x * torch.rand(2)

    busy_thread(lambda: None)
    torch.rand(1)
    before, f = torch.get_rng_state(), torch2jax(fn)
    jax.eval_shape(f, X)
    assert torch.equal(torch.get_rng_state(), before)
    close(f(X), fn(torch.tensor(X)))


def test_a_fused_function_follows_a_set_that_keeps_its_size():
    active = {1, 10}
    f = torch2jax(lambda x: x * sum(active), fuse="strict")
    for old, new in ((10, 100), (100, 1000), (1000, 10)):
        close(f(X), X * sum(active))
        active.symmetric_difference_update({old, new})
        close(f(X), X * sum(active))


def test_the_work_of_a_thread_that_threading_does_not_list_stands():
    model, job = shared_class("JOB['turn'](); return x * JOB['scale']")
    requests, done = queue.SimpleQueue(), queue.SimpleQueue()
    job["turn"] = lambda: requests.put(True) or done.get()

    def load():
        while requests.get():
            job["loaded"] = 1
            done.put(None)

    _thread.start_new_thread(load, ())
    job["turn"]()
    job["loaded"] = 0
    jax.eval_shape(torch2jax(model()), X)
    requests.put(False)
    assert job["loaded"] == 1
