# The named sweeps, in the format of docs/sweeps.md. A name in a list of blocks includes that sweep.
# Blocks whose data are absent are skipped with a note.

tasc: &everything {dataset: [office31, officehome, visda, domainnet], scenario: all, source: all, target: all, seed: [0, 1, 2]}
tasc_plus: {<<: *everything, method: tasc_plus}
baselines: {<<: *everything, method: &baselines [probe, source_only, dance, ovanet, uniot, dcc, glc, zero_shot, clip_distillation, mcm, neglabel, tanl]}
resnet50: {<<: *everything, dataset: office31, method: [probe, source_only, dance, ovanet, uniot, dcc, glc], model: &resnet "timm:resnet50.a1_in1k", seed: 0}
pacs:
  - {<<: *everything, dataset: pacs, method: [tasc, tasc_plus]}
  - {<<: *everything, dataset: pacs, method: tasc_plus, model: &siglip ViT-B-16-SigLIP2, seed: 0}
short:
  - {preset: short, scenario: OPDA, source: all, target: all}
  - {preset: short, scenario: CDA}
paper:
  - {<<: *everything, preset: paper, method: [tasc, source_only, dance, ovanet, uniot]}
  - {<<: *everything, preset: paper, dataset: office31, target_weight: 0}

table_1: [tasc, tasc_plus, baselines]
table_2: {<<: *everything, dataset: office31, target_weight: [1, 0]}
table_3: &open {<<: *everything, dataset: [office31, officehome], scenario: [OPDA, ODA]}
table_4: *open
table_search:
  - {<<: *everything, dataset: office31}
  - {<<: *everything, dataset: office31, search_tau: 0.02, warm_rounds: 0, search_images: 1000000, normalise_loss: false, normalise_entropy: false}
ablations: [table_2, table_3, table_search]

table_A2: &compared {<<: *everything, dataset: office31, scenario: OPDA, method: [tasc, tasc_plus, *baselines]}
table_A3: {<<: *compared, scenario: ODA}
table_A4: {<<: *compared, scenario: PDA}
table_A5: {<<: *compared, scenario: CDA}
table_A6: {<<: *compared, dataset: officehome}
table_A7: {<<: *compared, dataset: officehome, scenario: ODA}
table_A8: {<<: *compared, dataset: officehome, scenario: PDA}
table_A9: {<<: *compared, dataset: officehome, scenario: CDA}
table_A10: &ours {<<: *compared, method: [tasc, tasc_plus]}
table_A11: {<<: *ours, scenario: ODA}
table_A12: {<<: *ours, scenario: PDA}
table_A13: {<<: *ours, scenario: CDA}
table_A14: {<<: *ours, dataset: officehome}
table_A15: {<<: *ours, dataset: officehome, scenario: ODA}
table_A16: {<<: *ours, dataset: officehome, scenario: PDA}
table_A17: {<<: *ours, dataset: officehome, scenario: CDA}
table_A18: {<<: *ours, dataset: domainnet}
table_A19: {<<: *ours, dataset: visda}

# Each figure has the paper's setting and an Office-31 version.
figure_3a:
  - {method: [tasc, tasc_plus], seed: [0, 1, 2], scenario: [10/0/0, 10/0/4, 10/0/8, 10/0/11, 10/0/16, 10/0/21, 10/10/0, 10/10/4, 10/10/8, 10/10/11]}
  - {dataset: domainnet, pair: sketch>real, method: [tasc, tasc_plus], seed: [0, 1, 2], scenario: [150/0/0, 150/0/50, 150/0/100, 150/0/145, 150/50/0, 150/50/50, 150/50/100, 150/50/145]}
figure_3b:
  - {pair: &three [amazon>dslr, dslr>webcam, webcam>amazon], seed: [0, 1, 2], K0: [25, 40, 70, 100, 150, 200]}
  - {dataset: officehome, pair: art>clipart, seed: [0, 1, 2], K0: [70, 100, 150, 200]}
figure_3c:
  - {pair: *three, seed: [0, 1, 2], lambda_div: &weights [0.2, 0.4, 0.6, 0.8, 1.0]}
  - {dataset: officehome, pair: [art>clipart, clipart>product, product>real_world, real_world>art], seed: [0, 1, 2], lambda_div: *weights}
figure_3d: {pair: *three, seed: [0, 1, 2], gamma_ent: [0.1, 0.2, 0.3, 0.4, 0.5]}
sensitivity: [figure_3a, figure_3b, figure_3c, figure_3d]
figure_A1: [{pair: amazon>webcam}, {dataset: officehome, pair: art>clipart}]
figure_A2: {pair: webcam>dslr}

# One seed: the three class orders already give each set twelve tasks or more.
suite: &suite
  dataset: [photoart50, grocery, cifar100, gtsrb, neu_defects, trashnet, seedlings, mnist]
  scenario: all
  source: all
  target: all
  class_order: [1, 2, 3]
  method: [*baselines, names_only, tasc, tasc_plus]
table_suite: suite
table_encoders:
  - {<<: *everything, dataset: office31, method: &four [probe, zero_shot, tasc, tasc_plus]}
  - {<<: *everything, dataset: office31, method: *four, model: *siglip, seed: 0}
  - {<<: *everything, dataset: office31, method: *four, model: ViT-L-14-quickgelu, templates: single, seed: 0}
  - {<<: *suite, method: *four, model: [ViT-B-16-quickgelu, *siglip]}
  - {<<: *everything, dataset: office31, method: [probe, tasc_plus], model: [*resnet, "timm:vit_small_patch14_dinov2.lvd142m@224"], seed: 0}
table_precision:
  - {<<: *suite, method: tasc_plus, precision: [auto, int8]}
  - {<<: *suite, method: tasc_plus, model: *siglip, precision: [float, int8]}
  - {<<: *everything, dataset: office31, method: [tasc, tasc_plus], precision: [auto, int8]}
  - {<<: *everything, dataset: office31, method: tasc_plus, model: *siglip, precision: [float, int8], seed: 0}
table_pacs: pacs
table_naming: [pacs, {<<: *everything, dataset: office31, method: [tasc, tasc_plus]}]
table_trust:
  - {<<: *suite, method: tasc_plus, model: &both [ViT-B-16-quickgelu, *siglip]}
  - {<<: *suite, method: tasc_plus, model: *both, dataset: blood_cells}
  - {<<: *everything, method: tasc_plus, model: *both, dataset: [office31, pacs], seed: 0}
table_names:
  - {<<: *suite, method: names_only, model: *both}
  - {<<: *everything, method: names_only, model: *both, dataset: office31, seed: 0}
table_plus:
  - &parts
    method: tasc_plus
    without: ["", duplicates, whitening, graph, shift, names, wordnet, kernel, density, priors, views, context, share, consensus]
    scenario: [OPDA, CDA]
    dataset: [office31, pacs]
  - {<<: *parts, dataset: [photoart50, grocery, cifar100, gtsrb, neu_defects, trashnet, seedlings, mnist], class_order: 1}

all: [table_1, resnet50, ablations, sensitivity, table_naming, suite, table_encoders, table_precision, table_trust, table_names, table_plus, short]
