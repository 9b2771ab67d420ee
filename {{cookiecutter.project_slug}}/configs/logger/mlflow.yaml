# Takes any argument of Lightning's MLFlowLogger.
_target_: kindling_project.engine.training.loggers.mlflow
experiment_name: kindling_project
tracking_uri: ${oc.env:MLFLOW_TRACKING_URI,"sqlite:///mlflow.db"}
