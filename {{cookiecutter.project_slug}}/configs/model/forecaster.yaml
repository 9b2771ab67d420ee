# A blend of a linear map, a small network and the last season. linear_forecaster is the first alone.
_target_: kindling_project.models.forecast.BlendedForecaster
width: 64
dropout: 0.1
