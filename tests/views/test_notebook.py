from types import SimpleNamespace
from xml.etree import ElementTree

from aeppl_sigma.messages import LinkData, Message, MessageType

import numpy as np
import pytest

from tests.messages.helpers import Feed, contents, weighted
from tests.views.helpers import HOSTILE, NormalMarginal, finite, independent


def shown(thing):
    """The text of a display, which must be well formed and hold no element of the user's."""
    root = ElementTree.fromstring(thing._repr_html_())
    assert root.find(".//script") is None
    return " ".join(root.itertext())


def test_names_stay_text():
    node = SimpleNamespace(name=HOSTILE)
    link = LinkData(node, node, True, [()] * 4)
    link.pretty_log[HOSTILE] = HOSTILE
    link.write(weighted([[1, 2]], **{HOSTILE: HOSTILE}))
    states = finite(HOSTILE, [HOSTILE, "b"], (2,))
    posterior = independent(states, NormalMarginal("x", 0))
    for thing in (link, link.memory, states, NormalMarginal(HOSTILE, 0), posterior, posterior.plan):
        assert "<script>alert" in shown(thing)


@pytest.mark.parametrize("own", [False, True])
def test_messages_show_constants_and_leave_graphs_alone(own):
    arguments = contents(np.random.default_rng(0), own=own)
    assert f"{arguments['parameter'].flat[0]:.4g}" in shown(Message(**arguments))
    assert "symbolic" in shown(Feed("symbolic").message(**arguments))
    assert "identity" in shown(Message.identity())
    assert "Undefined" in shown(Message(MessageType.Undefined))


def test_a_link_shows_its_state():
    link = LinkData(SimpleNamespace(name="x"), SimpleNamespace(name="f"), False, [()] * 4)
    assert "f → x" in shown(link) and "Nothing written" in shown(link)
    link.write(weighted([[1, 3]]))
    assert "0.25, 0.75" in shown(link) and "not new" not in shown(link)
    link.read()
    link.write(weighted([[1.0, 2.0]], Feed("symbolic")))
    assert "undecided" in shown(link)


def test_displays_are_bounded():
    marginals = finite("z", range(3), (100_000,)), finite("n", range(5000))
    posterior = independent(*marginals)
    assert all(len(thing._repr_html_()) < 10_000 for thing in (*marginals, posterior))
    assert "log evidence -12.5, exact" in shown(posterior)
