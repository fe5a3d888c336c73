"""A buffer that is capped in bytes, as the default one is."""

import pytest
from stream_rig import LARGE, SMALL, identities, stream

from ranktide.streams import Fifo

from support import wait_until


@pytest.mark.parametrize("width", [SMALL, LARGE])
def test_it_holds_what_fits_until_a_peek_or_a_batch_needs_more(width):
    with stream(Fifo(1024), most_bytes=6 * (4 * width + 8)) as rig:
        fed = rig.members([40], width)
        rig.reader.peek(1)
        wait_until(lambda: rig.received() == 6, "a full buffer")
        assert rig.reader._batcher.gauge() == (6, 6, 0, 6)
        assert identities(rig.reader.peek(9)) == [(0, n) for n in range(9)]
        batches = [identities(batch) for batch in rig.reader.batches(20)]
        assert batches == [[(0, n) for n in range(low, low + 20)] for low in (0, 20)]
        assert rig.reader._batcher.gauge()[3] == 20
        fed.result()
