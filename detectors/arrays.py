"""Array type aliases."""

import numpy as np
from numpy.typing import NDArray

type Float64Array = NDArray[np.float64]
type Float32Array = NDArray[np.float32]
type Int64Array = NDArray[np.int64]
type Int32Array = NDArray[np.int32]
type UInt8Array = NDArray[np.uint8]
type IndexArray = NDArray[np.intp]
type BoolArray = NDArray[np.bool_]
