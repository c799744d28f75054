# FRNN's named data sets. Campaigns (train, test) are those of frnn/sources/tree.yaml.
groups:
  shared: [q95, li, ip, energy, lm, dens, pradcore, pradedge, pin]
  jet: [q95, li, ip, energy, lm, dens, pradcore, pradedge, pradtot, pin, energydt]
  d3d: [q95, li, ip, lm, betan, energy, dens, pradcore, pradedge, pin, torquein, ipdirect,
        iptarget, iperr]
  direction: [ipdirect]
  profiles: [etemp_profile, edens_profile]
  temperature: [etemp_profile]
  density: [edens_profile]
  more_profiles: [itemp_profile, zdens_profile, trot_profile, pthm_profile, neut_profile,
                  q_profile, bootstrap_current_profile, q_psi_profile]

sets:
  jet_all: {train: [carbon], test: [ilw], groups: [jet, profiles]}
  jet_0D: {train: [carbon], test: [ilw], groups: [jet]}
  jet_1D: {train: [carbon], test: [ilw], groups: [profiles]}
  jet_carbon_all: {train: [carbon], groups: [jet, profiles]}
  jet_mixed_all: {train: [carbon, ilw], groups: [jet, profiles]}
  jet_late: {train: [late], groups: [jet, profiles]}
  jet_carbon_to_late_0D: {train: [carbon], test: [late], groups: [jet]}
  jet_fully_defined: {train: [carbon], test: [ilw], groups: [shared, profiles]}
  jet_fully_defined_0D: {train: [carbon], test: [ilw], groups: [shared]}
  jet_temp_profile: {train: [carbon], test: [ilw], groups: [temperature]}
  jet_dens_profile: {train: [carbon], test: [ilw], groups: [density]}
  jenkins_jet: {train: [jenkins_carbon], test: [jenkins_ilw], groups: [jet, profiles]}

  d3d_all: {train: [d3d], groups: [d3d, profiles]}
  d3d_0D: {train: [d3d], groups: [d3d]}
  d3d_1D: {train: [d3d], groups: [direction, profiles]}
  d3d_all_profiles: {train: [d3d], groups: [direction, profiles, more_profiles]}
  d3d_2019: {train: [d3d_2019], groups: [d3d, profiles]}
  d3d_data_max_tol: {train: [d3d_2019], groups: [d3d, profiles], tolerance: 0.029}
  d3d_data_garbage: {train: [d3d_2019], groups: [d3d, profiles], tolerance: 0.029}
  d3d_fully_defined: {train: [d3d], groups: [shared, profiles]}
  d3d_fully_defined_0D: {train: [d3d], groups: [shared]}
  d3d_temp_profile: {train: [d3d], groups: [temperature]}
  d3d_dens_profile: {train: [d3d], groups: [density]}
  jenkins_d3d: {train: [jenkins_d3d], groups: [d3d, profiles]}

  jet_to_d3d_all: {train: [carbon, ilw], test: [d3d], groups: [shared, profiles]}
  jet_to_d3d_0D: {train: [carbon, ilw], test: [d3d], groups: [shared]}
  jet_to_d3d_1D: {train: [carbon, ilw], test: [d3d], groups: [profiles]}
  d3d_to_jet_all: {train: [d3d], test: [ilw], groups: [shared, profiles]}
  d3d_to_jet_0D: {train: [d3d], test: [ilw], groups: [shared]}
  d3d_to_jet_1D: {train: [d3d], test: [ilw], groups: [profiles]}
  d3d_to_late_jet: {train: [d3d], test: [late], groups: [shared, profiles]}
