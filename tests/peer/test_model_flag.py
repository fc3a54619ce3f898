from lumabri import kernels
from lumabri.peer.files.model_flag import model_folder
from lumabri.settings import Settings


def test_packing_keeps_to_the_threads_and_the_instruction_set_that_were_set(checkpoint, tmp_path):
    builds = set()

    def progress(*_):
        builds.add((kernels.describe().isa, kernels.describe().threads))

    try:
        model_folder(str(checkpoint), None, Settings(tmp_path, threads=1, isa="scalar"), progress)
    finally:
        kernels.configure()
    assert builds == {("scalar", 1)}
