from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from engine.channel import FrameReader, frame
from engine.messages import Abort, Request, Sampling, ToEngine

SAMPLING = Sampling(logit_bias={5: -1.5}, noise_key=2**63 - 1)
MESSAGES = [Abort(1), Request(id=2, prompt=[1, 2], max_tokens=3, sampling=SAMPLING), Abort(2)]
DATA = b"".join(map(frame, MESSAGES))


@given(st.lists(st.integers(0, len(DATA))))
def test_messages_survive_any_split(cuts):
    reader = FrameReader(ToEngine)
    parts = (DATA[a:b] for a, b in pairwise([0, *sorted(cuts), None]))
    assert [message for part in parts for message in reader.feed(part)] == MESSAGES
