_target_: kindling_project.models.forecast.Forecaster
width: 0 # above 0, an MLP of this width is added to the linear map
dropout: 0.2 # applies in that MLP
