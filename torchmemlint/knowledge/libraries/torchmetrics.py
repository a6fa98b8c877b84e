"""torchmetrics."""

from torchmemlint.knowledge.library import Hook, Library, words

LIBRARY = Library(
    words("torchmetrics"),
    weightless=r"torchmetrics\..*",
    tree_maps={"apply_to_collection": (2, 0)},
    # `update` runs with gradients off, also when it is called directly.
    hooks={"Metric": {"update": Hook(grad=False, wraps=True), "compute": Hook(grad=False, repeats=False)}},
)

# Each update adds its inputs, or as many values, to a list, until `reset()`.
STORING = words(
    """AdjustedMutualInfoScore AdjustedRandScore BinaryCalibrationError CalibrationError
    CalinskiHarabaszScore CatMetric CompletenessScore CosineSimilarity DaviesBouldinScore DunnIndex
    ErrorRelativeGlobalDimensionlessSynthesis FowlkesMallowsIndex HomogeneityScore InceptionScore
    KendallRankCorrCoef KernelInceptionDistance MeanAveragePrecision
    MemorizationInformedFrechetInceptionDistance MulticlassCalibrationError MutualInfoScore
    NormalizedMutualInfoScore QualityWithNoReference RandScore RelativeAverageSpectralError RetrievalAUROC
    RetrievalFallOut RetrievalHitRate RetrievalMAP RetrievalMRR RetrievalNormalizedDCG RetrievalPrecision
    RetrievalPrecisionRecallCurve RetrievalRPrecision RetrievalRecall RetrievalRecallAtFixedPrecision
    SpatialDistortionIndex SpearmanCorrCoef SpectralDistortionIndex VMeasureScore"""
)
# The curves do so unless `thresholds` bins their inputs. These are its positions in each task's class.
_TASKS = ("", "Binary", "Multiclass", "Multilabel")
_POSITIONS = {
    "AUROC": (1, 1, 2, 2),
    "AveragePrecision": (1, 0, 2, 2),
    "EER": (1, 0, 1, 1),
    "LogAUC": (1, 1, 3, 3),
    "PrecisionAtFixedRecall": (2, 1, 2, 2),
    "PrecisionRecallCurve": (1, 0, 1, 1),
    "ROC": (1, 0, 1, 1),
    "RecallAtFixedPrecision": (2, 1, 2, 2),
    "SensitivityAtSpecificity": (2, 1, 2, 2),
    "SpecificityAtSensitivity": (2, 1, 2, 2),
}
THRESHOLDS_POSITION = {
    f"{task}{curve}": position
    for curve, positions in _POSITIONS.items()
    for task, position in zip(_TASKS, positions, strict=True)
}
_OTHERS = words(
    """BERTScore CLIPImageQualityAssessment CompleteIntersectionOverUnion DiceScore
    DistanceIntersectionOverUnion ExtendedEditDistance FleissKappa GeneralizedIntersectionOverUnion InfoLM
    IntersectionOverUnion LearnedPerceptualImagePatchSimilarity LipVertexError ROUGEScore
    VideoMultiMethodAssessmentFusion VisualInformationFidelity"""
)
# Every metric that, with its default arguments, adds to a list at each update.
GROWING = STORING.union(THRESHOLDS_POSITION, _OTHERS)
# It passes each update on to the metrics that it is given.
COLLECTION = "MetricCollection"
# These did so before the given version.
STORED_BEFORE = dict.fromkeys(
    ("StructuralSimilarityIndexMeasure", "MultiScaleStructuralSimilarityIndexMeasure"), "0.10"
)
