"""The real chat around a model that says what it is told to, which no random model would.

A message is a JSON list of steps: `{"say": TEXT}`, `{"think": TEXT}`, `{"warn": TEXT}`,
`{"job": [LABEL, DONE, TOTAL]}`, `{"fail": TEXT}`, `{"hang": true}` until Ctrl-C,
`{"freeze": true}` even after it, `{"recite": true}` for the roles that it was given,
`{"unchecked": TEXT}` for what may follow, or `{"until": NAME}` to wait for that file in the home.
The message `stall` waits before its reply begins, as a slow template would. Others get no answer.
"""

import json
import logging
import sys
import threading
from contextlib import nullcontext

from lumabri.chat.current_model import CurrentModel
from lumabri.chat.display import Display
from lumabri.chat.live import LiveDisplay
from lumabri.chat.models import FinishedReply, PendingReply
from lumabri.chat.session import Session
from lumabri.cli.shared.progress import show_progress
from lumabri.engine.text.events import Answer, Reasoning
from lumabri.errors import Unavailable
from lumabri.settings import Settings
from tests.support.swarm import wait_until


class ScriptedModel:
    name, description, swarm = "scripted", "for tests", None

    def __init__(self, progress):
        self.progress = progress

    def begin_reply(self, messages):
        cancelled, said, script = threading.Event(), [], messages[-1]["content"]
        unchecked = [""]
        if script == "stall":
            print("stalling", flush=True)
            cancelled.wait()

        def events():
            for step in json.loads(script) if script.startswith("[") else ():
                match step:
                    case {"say": text}:
                        said.append(text)
                        yield from map(Answer, text)
                    case {"unchecked": text}:
                        unchecked.append(text)
                    case {"until": name}:
                        wait_until((Settings.load().home / name).exists)
                    case {"think": text}:
                        yield Reasoning(text)
                    case {"recite": _}:
                        said.append("heard " + " ".join(m["role"] for m in messages))
                        yield Answer(said[-1])
                    case {"warn": text}:
                        logging.getLogger("lumabri.peer").warning(text)
                    case {"job": job}:
                        self.progress(*job)
                    case {"hang": _}:
                        cancelled.wait()
                    case {"freeze": _}:
                        threading.Event().wait()
                    case {"fail": text}:
                        raise Unavailable(text)

        def finish():
            message = {"role": "assistant", "content": "".join(said)}
            return FinishedReply(
                message, "cancelled" if cancelled.is_set() else "stop", len(said), 0, {}
            )

        return PendingReply(events, cancelled.set, lambda: None, finish, 0, lambda: unchecked[-1])


if __name__ == "__main__":
    with show_progress() as bars:
        display = Display(bars) if "--plain" in sys.argv else LiveDisplay(bars)
        bars.mute()
        with CurrentModel(lambda _: nullcontext(ScriptedModel(display.progress))) as current:
            Session(current, display, None, Settings.load().home).run()
