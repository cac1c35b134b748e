"""The keys under which a saved FOLOF stores its records. They are part of the file format."""

from detectors.folof.clustering import FuzzyClustering
from detectors.folof.covariances import ClusterCovariances
from detectors.folof.lof import UnivariateLof
from detectors.folof.scaling import ColumnScaler
from detectors.serialization import RecordLayout

SCALER_KEYS = frozendict(means="means", scales="scales", resolutions="steps")
CLUSTERING_KEYS = frozendict(
    m="m",
    costs="costs",
    elbow_index="elbow",
    centres="centres",
    is_small="small",
    mean_dof="average",
    large_centres="large_centres",
    large_cluster_counts="large_counts",
    mean_squared_distances="large_averages",
)
COVARIANCE_KEYS = frozendict(
    centres="centres",
    whitening_matrices="whiteners",
    cluster_counts="counts",
    mean_squared_distances="averages",
)
LOF_KEYS = frozendict(
    offsets="starts",
    values="values",
    counts="counts",
    k_distances="k_distances",
    densities="densities",
    min_distances="floors",
    k="k",
)
FOLOF_RECORD_LAYOUTS = frozendict(
    scaler_=RecordLayout("columns_", ColumnScaler, SCALER_KEYS),
    clustering_=RecordLayout("clustering_", FuzzyClustering, CLUSTERING_KEYS),
    covariances_=RecordLayout("shapes_", ClusterCovariances, COVARIANCE_KEYS),
    value_lof_=RecordLayout("value_lines_", UnivariateLof, LOF_KEYS),
    residual_lof_=RecordLayout("surprise_lines_", UnivariateLof, LOF_KEYS),
)
