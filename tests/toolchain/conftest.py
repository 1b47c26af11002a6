import cv2
import numpy as np
import pytest

from eyepost.imaging import samples
from support.images import add_lesions, make_image


@pytest.fixture(scope="session")
def label_file(tmp_path_factory):
    """A label file over rotated copies of one retina, with more lesions drawn for higher grades."""
    directory, rng = tmp_path_factory.mktemp("clinic"), np.random.default_rng(0)
    retina = cv2.resize(make_image(), (512, 512), interpolation=cv2.INTER_AREA)
    rows = ["file,patient,grade,gradable,split"]
    for index in range(90):
        split, grade = ("train", "train", "val", "val", "test")[index % 5], (0, 3, 0, 4)[index // 5 % 4]
        photo = cv2.warpAffine(retina, cv2.getRotationMatrix2D((255.5, 255.5), rng.uniform(-25, 25), 1), (512, 512))
        photo = cv2.convertScaleAbs(add_lesions(photo, 35 * grade, index), alpha=rng.uniform(0.6, 1.05))
        (directory / split).mkdir(exist_ok=True)
        (directory / split / f"{index}.jpg").write_bytes(samples.encode_jpeg(photo))
        rows.append(f"{split}/{index}.jpg,p{index},{grade},1,{split}")
    (directory / "labels.csv").write_text("\n".join(rows))
    return directory / "labels.csv"
