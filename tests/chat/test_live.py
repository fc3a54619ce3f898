from lumabri.chat.live import LiveDisplay
from lumabri.terminal import Bars


def test_an_interrupted_download_leaves_no_bar_under_the_next_reply(capsys):
    display = LiveDisplay(Bars())
    with display.loading():
        display.progress("Downloading", 1, 10)
    with display.replying():
        display.refresh()
    shown = capsys.readouterr().out
    assert "Ctrl-C stops the reply" in shown
    assert "Downloading" not in shown
