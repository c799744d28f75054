"""From FRNN's conf.yaml to a configuration of ours."""

from frnn.tools.convert.convert import Conversion, convert_conf

__all__ = ["Conversion", "convert_conf"]
