from .apps.demo import demo as demo
from .apps.experiments import experiment as experiment
from .apps.service.hosting import host as host
from .apps.studies.bench import bench as bench
from .apps.widgets.case_browser import CaseBrowser as CaseBrowser
from .apps.widgets.risk_slider import RiskSlider as RiskSlider
from .apps.widgets.stage_slider import StageSlider as StageSlider
from .base.errors import InputError as InputError
from .data.batches import Batch as Batch
from .data.check import check as check
from .data.sites import Site as Site
from .federated.network.invitations import invite as invite
from .federated.network.joining import join as join
from .federated.network.serving import serve as serve
from .federated.privacy.keys import key as key
from .federated.simulation import federate as federate
from .learning.check_method import check_method as check_method
from .learning.compare import compare as compare
from .learning.learner import Learner as Learner
from .methods.contract import Fit as Fit
from .methods.contract import Method as Method
from .methods.contract import Stage as Stage
from .methods.contract import Sweep as Sweep
from .models.backbone import Backbone as Backbone
from .models.heads import Head as Head
from .scoring.results import Results as Results

__version__: str
