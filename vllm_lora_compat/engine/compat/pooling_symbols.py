"""The rows of the symbol table for an adapter's own labels and pooling."""

from vllm_lora_compat.engine.compat.symbol import at, rows_of

_FOLDER, _POOLING = "adapter-folder", ".entrypoints.pooling"
POOLING_MARKS = at(".pooling_params:PoolingParams.extra_kwargs", "0.10.1", needed_by=_FOLDER)
STEP_LENGTHS = at(".v1.pool.metadata:PoolingCursor.num_scheduled_tokens_cpu", "0.10.2", needed_by=_FOLDER)
POOLING_OUTPUT = at(
    ".v1.engine.output_processor:RequestState._new_pooling_output", "0.9.2", needed_by=_FOLDER
)
CHECK_POOLING_MODEL = at(
    f"{_POOLING}.base.serving:PoolingBaseServing._check_model", "0.25.0", needed_by=_FOLDER
)
RENDER_FOR_POOLING = at(
    f"{_POOLING}.base.io_processor:PoolingIOProcessor.render", "0.26.0", needed_by=_FOLDER
)
BUILD_CLASSIFICATION = at(
    f"{_POOLING}.classify.serving:ServingClassification._build_response", "0.12.0", needed_by=_FOLDER
)

ALL = rows_of(globals())
