"""Operators with no lowering run in Python, and never silently."""

import warnings

import numpy as np
import pytest
from support import Net, assert_close, check, load, normal, onnxruntime_result, run

import onnxjit


def with_sequences():
    net = Net()
    y = net.Tanh(net.input("x", ["n", 3, 3]))
    first, second = net.SplitToSequence(y, name="split"), net.SplitToSequence(net.Neg(y))
    product = net.Mul(net.SequenceAt(first, 0), net.SequenceAt(second, -1))
    net.Add(product, net.Abs(y))
    return net.model()


def test_one_warning_names_the_operators_and_explain_shows_them():
    with pytest.warns(RuntimeWarning) as caught:
        session = load(with_sequences(), strict=False)
        for count in (2, 5):
            feed = {"x": normal(count, 3, 3)}
            assert_close(run(session, **feed), onnxruntime_result(with_sequences(), feed))
    assert len(caught) == 1
    assert "SplitToSequence" in str(caught[0].message) and "SequenceAt" in str(caught[0].message)
    assert caught[0].filename.endswith("support.py")
    hosts = [task for task in session.explain().tasks if task.device == "host"]
    assert len(hosts) == 4 and hosts[0].nodes == ("split",)


def test_strict_refuses_on_loading():
    with pytest.raises(onnxjit.Error, match=r"SplitToSequence \(node 'split'.*SequenceAt.*strict"):
        load(with_sequences())


def test_a_severity_of_3_silences_the_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert load(with_sequences(), strict=False, quiet=True).explain().tasks


def test_unknown_operators_are_all_listed_on_loading():
    net = Net()
    net.Frobnicate(net.Scale2(net.input("x", [1]), domain="my.domain"))
    with pytest.raises(onnxjit.Error, match=r"Frobnicate, my\.domain\.Scale2"):
        net.session(strict=False)


def test_unknown_operators_inside_subgraphs_are_listed_too():
    body, net = Net(prefix="in"), Net()
    graph = body.body(body.Frobnicate("x"))
    net.If(net.Greater(net.input("x", []), 0.0), then_branch=graph, else_branch=graph)
    with pytest.raises(onnxjit.Error, match="know these operators: Frobnicate"):
        net.session(strict=False)


def test_a_result_whose_rank_only_a_run_shows_goes_on_compiled(compiles):
    net = Net()
    parts = net.SequenceConstruct(net.input("a", [2]), net.input("b", [2, 3]))
    net.Exp(net.SequenceAt(parts, net.input("i", [], np.int64)), name="exp")
    session = net.session(strict=False, quiet=True)
    for turn, i in enumerate((0, 1, 0, 1)):
        compiles.clear()
        feed = {"a": normal(2), "b": normal(2, 3)}
        assert_close(run(session, **feed, i=i), [np.exp(feed["ab"[i]])])
        assert session.explain().tasks[-1].engine == "map" and bool(compiles) == (turn < 2)


def test_sequences_pass_between_host_tasks():
    net = Net()
    parts = net.SplitToSequence(net.Relu(net.input("x", ["n", 4])), axis=1)
    net.Exp(net.ConcatFromSequence(net.SequenceErase(parts, 1), axis=1))
    check(net.model(), {"x": normal(3, 4)}, strict=False, quiet=True)


def test_a_failing_host_task_names_the_node_and_the_input():
    net = Net()
    net.SequenceAt(net.SplitToSequence(normal(4)), net.input("i", [], np.int64), name="pick")
    session = net.session(strict=False, quiet=True)
    with pytest.raises(onnxjit.Error, match=r"'pick' \(SequenceAt\) failed on input 'i'"):
        run(session, i=7)
    assert run(session, i=2)[0] == normal(4)[2]
