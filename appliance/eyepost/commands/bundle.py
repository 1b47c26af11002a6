from pathlib import Path

import click

from eyepost.commands import INPUT_DIRECTORY, INPUT_FILE, OUTPUT_FILE, data_option, json_option
from eyepost.errors import EyepostError

_optional_data_option = click.option(
    "--data", "data_directory", type=INPUT_DIRECTORY, help="Use the current bundle of this data directory."
)


@click.group()
def bundle() -> None:
    """Show, sign, install and roll back model bundles."""


@bundle.command()
@click.argument("path", type=INPUT_FILE, required=False)
@_optional_data_option
@json_option
def show(path: Path | None, data_directory: Path | None, as_json: bool) -> None:
    """Check a bundle's hashes and describe it; by default the shipped one."""
    import msgspec

    from eyepost.bundle.archive import Bundle
    from eyepost.bundle.signing import get_signer
    from eyepost.inference.bundle_store import BundleStore

    loaded_bundle = Bundle(path or (data_directory and BundleStore(data_directory).list_candidates()[0]))
    loaded_bundle.read_members()
    if as_json:
        click.echo(
            msgspec.json.encode(
                {
                    "id": loaded_bundle.id,
                    "signer": get_signer(loaded_bundle),
                    **msgspec.to_builtins(loaded_bundle.manifest),
                }
            )
        )
        return
    signature_status = f"signed with the key {key}" if (key := get_signer(loaded_bundle)) else "unsigned"
    click.echo(f"{loaded_bundle.id}, {loaded_bundle.path.stat().st_size / 1e6:.1f} MB, {signature_status}")
    for role, network in loaded_bundle.manifest.networks.items():
        click.echo(f"{role}: {network.input_size} px, {network.preprocessing}; gives {', '.join(network.scores)}")
        click.echo(f"  {', '.join(f'{name}: {value}' for name, value in network.provenance.items())}")
    click.echo(f"thresholds: {msgspec.json.encode(loaded_bundle.manifest.thresholds).decode()}")


@bundle.command()
@click.argument("key", type=OUTPUT_FILE)
def keygen(key: Path) -> None:
    """Make a signing key KEY, and KEY.pub for the devices."""
    from eyepost.bundle.signing import generate_key

    click.echo(f"Keep {key} secret. Give {generate_key(key)} to each device.")


@bundle.command()
@click.argument("path", type=INPUT_FILE)
@click.option("--key", type=INPUT_FILE, required=True, help="The private key.")
def sign(path: Path, key: Path) -> None:
    """Sign a bundle, in place."""
    from eyepost.bundle import signing
    from eyepost.bundle.archive import Bundle

    click.echo(f"Signed {path} with the key {signing.sign_bundle(Bundle(path), key)}.")


@bundle.command()
@click.argument("public_key", type=INPUT_FILE)
@data_option
def trust(public_key: Path, data_directory: Path) -> None:
    """Let this device install bundles signed with a key."""
    from eyepost.inference.bundle_store import BundleStore
    from eyepost.store.database import make_data_directory

    make_data_directory(data_directory)
    click.echo(f"This device now trusts the key {BundleStore(data_directory).trust_key(public_key)}.")


@bundle.command()
@click.argument("path", type=INPUT_FILE)
@data_option
def install(path: Path, data_directory: Path) -> None:
    """Check, self-test and switch to a signed bundle. A running appliance follows by itself."""
    from eyepost.inference.bundle_store import BundleStore

    click.echo(f"Installed {BundleStore(data_directory).install_bundle(path).id}.")


@bundle.command()
@data_option
def rollback(data_directory: Path) -> None:
    """Go back to the previous bundle."""
    from eyepost.inference.bundle_store import BundleStore

    click.echo(f"Rolled back to {BundleStore(data_directory).roll_back().id}.")


@bundle.command()
@click.argument("path", type=INPUT_FILE, required=False)
@_optional_data_option
def engines(path: Path | None, data_directory: Path | None) -> None:
    """Build and self-test the TensorRT engines now, so that the first start need not."""
    from eyepost.bundle.archive import DEFAULT_BUNDLE
    from eyepost.daemon.worker_supervisor import ENGINE_BUILD_TIMEOUT_SECONDS
    from eyepost.inference.bundle_store import BundleStore
    from eyepost.inference.worker import Worker

    bundle_path = path or (BundleStore(data_directory).list_candidates()[0] if data_directory else DEFAULT_BUNDLE)
    with Worker(
        bundle_path,
        "tensorrt",
        None,
        data_directory / "engines" if data_directory else None,
        ENGINE_BUILD_TIMEOUT_SECONDS,
    ) as worker:
        worker_info = worker.info
    if worker_info.fallback_reason:
        raise EyepostError(f"{worker_info.model} will run on {worker_info.backend}. {worker_info.fallback_reason}")
    click.echo(f"The engines for {worker_info.model} are built and pass their self-test: {worker_info.backend}.")
