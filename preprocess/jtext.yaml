# J-TEXT, from JDDB files with the tags of the ITU disruption prediction challenge.
#
#   frnn preprocess FOLDER recipe=jtext --out jtext.h5
#
# JDDB records no units. Those here were inferred from one shot, in which P_in matches ip times vl,
# and ne_nG follows from ne0 and ip. Signals whose scale is not known have no unit.
machine: jtext
dt: 0.001
window: {signal: ip, threshold: 5.0e+4}

signals:
  ip: {source_unit: kA, unit: A, absolute: true, valid: [null, 5.0e+5]}
  bt: {unit: T, absolute: true, valid: [0.3, 3.5]}
  v_loop: {aliases: vl, unit: V, valid: [-200, 200]}
  n_e: {aliases: ne0, source_unit: 1e19 m^-3, unit: m^-3, valid: [0, 2.0e+20]}
  greenwald_fraction: {aliases: ne_nG, valid: [0, 3]}
  p_input: {aliases: P_in, source_unit: kW, unit: W}
  radiation_proxy: # radiated over input power
  qa_proxy: # follows the edge safety factor
  ip_error:
  dx: # horizontal displacement
  dy: # vertical displacement
  locked_mode: {aliases: n=1 amplitude}
  rotating_mode: {aliases: rotating_mode_proxy}
  carbon_iii: {aliases: vs_c3_aa018}
  sxr_core: {aliases: sxr_cc_048}
