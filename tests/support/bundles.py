import msgspec

from eyepost.bundle import signing
from eyepost.bundle.archive import Bundle, write_bundle


def make_bundle_variant(path, key=None, members=None, **changes):
    """The shipped bundle's CPU graphs under another manifest, signed if a key is given."""
    shipped = Bundle()
    cpu_members = {
        name: shipped.read_member(name) for name in shipped.manifest.hashes if name.endswith(("cpu.onnx", ".npz"))
    }
    bundle = write_bundle(
        path, msgspec.structs.replace(shipped.manifest, **{"name": "other", **changes}), cpu_members | (members or {})
    )
    if key:
        signing.sign_bundle(bundle, key)
    return path
