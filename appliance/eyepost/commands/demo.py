import tempfile
import threading
import time
from pathlib import Path

import click

from eyepost.commands.serve import PORT


@click.command()
@click.option("--port", type=PORT, default=8080, help="The page's port; 0 for any free one.")
@click.option("--pause", type=click.FloatRange(0, 600), default=5.0, help="Seconds between the sample photos.")
def demo(port: int, pause: float) -> None:
    """Run the appliance on sample photos, in a directory that is removed afterwards."""
    from eyepost import atomic_io, service
    from eyepost.config import load_config
    from eyepost.imaging import samples

    right, left = samples.load_sample_photo("right"), samples.load_sample_photo("left")
    photos = {
        "DEMO-1_R.jpg": samples.apply_degradation(right, "blurred"),
        "DEMO-1_R_2.jpg": right,
        "DEMO-1_L.jpg": left,
    }
    with tempfile.TemporaryDirectory(prefix="eyepost-demo-") as directory:
        inbox = Path(directory) / "inbox"

        def write_photos() -> None:
            for name, pixels in photos.items():
                atomic_io.write_atomic(inbox / name, samples.encode_jpeg(pixels))
                time.sleep(pause)

        def on_ready(_: object, url: str) -> None:
            click.echo(f"Eyepost is at {url}\nA blurred photo comes first, then its retake, then the other eye.")
            click.echo(f"Copy your own photos into {inbox}, named like 007_R.jpg. Ctrl+C ends the demo.")
            threading.Thread(target=write_photos, daemon=True).start()

        config = load_config(None, site={"name": "Demo"}, inbox={"folder": str(inbox)}, web={"port": port})
        service.run_service(Path(directory) / "data", config, on_ready)
