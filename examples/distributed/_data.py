"""Two-class data for the examples."""

import numpy as np
import sklearn.datasets


def two_classes(path: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Returns features and labels of +1 and -1, from a LIBSVM file or the digits."""
    if path is None:
        images, digits = map(np.asarray, sklearn.datasets.load_digits(return_X_y=True))
        return images / 16, 2.0 * (digits % 2) - 1
    features, labels, *_ = sklearn.datasets.load_svmlight_file(str(path))
    if len(np.unique(labels)) != 2:
        raise SystemExit(f"{path} must have two classes, got {len(np.unique(labels))}.")
    return features.toarray(), np.where(labels == labels.max(), 1.0, -1.0)
