from budwood.lora.adapter import Adapter as Adapter, Problem as Problem
from budwood.lora.algebra.module import Module as Module
from budwood.lora.formats.reading import load as load
from budwood.lora.report.analysis import Report as Report, analyze as analyze
from budwood.lora.tools.baking import bake as bake
from budwood.lora.tools.checking import check as check
from budwood.lora.tools.comparing import diff as diff
from budwood.lora.tools.conversion import convert as convert
from budwood.lora.tools.extraction import extract as extract
from budwood.lora.tools.listing import list_adapters as list_adapters
from budwood.lora.tools.merging import merge as merge
from budwood.lora.tools.resizing import resize as resize
from budwood.lora.tools.stripping import strip as strip
