from appliance.models.job import Job
from appliance.models.key import ApiKey
from appliance.models.model import ModelConfig
from appliance.models.policy import CachePolicy, PolicyRevision
from appliance.models.worker import EngineState, Worker

__all__ = [
    "ApiKey",
    "CachePolicy",
    "EngineState",
    "Job",
    "ModelConfig",
    "PolicyRevision",
    "Worker",
]
