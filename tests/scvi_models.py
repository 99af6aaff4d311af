"""A tiny instance of each of scvi-tools' models, and the calls that a user makes on it once it is trained."""

import dataclasses
import inspect
from collections.abc import Callable

import numpy as np
import pandas as pd
import scvi
from anndata import AnnData
from mudata import MuData
from packaging.version import Version
from scipy import sparse
from scvi.model.base import BaseModelClass

# A benchmark runs this file with SIZES of its own.
CELLS, GENES = globals().get("SIZES", (100, 50))
# Earlier releases send some draws to the CPU whatever mps can do, and many of their methods take other arguments.
IS_CURRENT = Version(scvi.__version__) >= Version("1.5.3")
IS_1_3 = Version(scvi.__version__) < Version("1.4")
MIXTURE_PRIOR = {} if IS_1_3 else {"prior": "mog"}


def model_classes():
    """Return each PyTorch model that the installed release exports and can import, by name."""
    found = {}
    for package in (scvi.model, scvi.external):
        for name, value in vars(package).items():
            is_model = inspect.isclass(value) and issubclass(value, BaseModelClass)
            if is_model and not any("jax" in base.__name__.lower() for base in value.__mro__):
                found[name] = value
    return found


def cells(columns=None, seed=0, prefix="gene"):
    """Return sparse counts with batches, samples, labels, proteins and coordinates."""
    rng, columns = np.random.default_rng(seed), columns or GENES
    levels = {"batch": (1, 2), "sample": (1, 4), "label": (4, 3)}
    obs = pd.DataFrame(
        {
            name: pd.Categorical([f"{name}{i // step % count}" for i in range(CELLS)])
            for name, (step, count) in levels.items()
        },
        [f"cell{i}" for i in range(CELLS)],
    )
    counts = rng.negative_binomial(2, 0.4, (CELLS, columns)).astype("float32")
    adata = AnnData(sparse.csr_matrix(counts), obs, pd.DataFrame(index=[f"{prefix}{i}" for i in range(columns)]))
    adata.obs["size"] = counts.sum(1) / counts.sum(1).mean()
    adata.obsm["protein"] = pd.DataFrame(rng.poisson(20, (CELLS, 5)), adata.obs_names, list("abcde"))
    adata.obsm["spatial"] = adata.obsm["X_spatial"] = rng.random((CELLS, 2))
    return adata


def dense_cells(**options):
    adata = cells(**options)
    adata.X = adata.X.toarray()
    return adata


def simple(make=cells, init=None, **setup):
    def build(cls):
        adata = make()
        cls.setup_anndata(adata, **setup)
        return cls(adata, **(init or {}))

    return build


def trained(name):
    model = MODELS[name].build(model_classes()[name])
    model.train(max_epochs=1)
    return model


def from_reference(name):
    def build(cls):
        adata = dense_cells(seed=1)
        cls.setup_anndata(adata)
        return cls.from_rna_model(adata, trained(name), **({"vamp_prior_p": 2} if name == "CondSCVI" else {}))

    return build


def multivi(cls):
    mdata = MuData(
        {"rna": cells(), "atac": cells(seed=1, prefix="peak"), "protein": dense_cells(columns=5, prefix="p")}
    )
    layers = {"rna_layer": "rna", "atac_layer": "atac", "protein_layer": "protein", "batch_key": "rna"}
    cls.setup_mudata(mdata, batch_key="batch", modalities=layers)
    mdata.obs["label"] = mdata["rna"].obs["label"]
    return cls(mdata, n_genes=GENES, n_regions=GENES)


def scar(cls):
    return simple(dense_cells, {"ambient_profile": np.full((GENES, 1), 1 / GENES)})(cls)


def gimvi(cls):
    reference, slide = cells(), cells(columns=GENES // 2, seed=1)
    for adata in (reference, slide):
        cls.setup_anndata(adata, batch_key="batch")
    return cls(reference, slide)


def cellassign(cls):
    adata = cells()
    cls.setup_anndata(adata, "size", batch_key="batch")
    return cls(adata, pd.DataFrame(np.eye(3)[np.arange(GENES) % 3], adata.var_names, ["B", "T", "DC"]))


def tangram(cls):
    mdata = MuData({"sc": dense_cells(), "sp": dense_cells(seed=1)})
    mdata["sp"].obs["density"] = 1 / CELLS
    layers = {"density_prior_key": "sp", "sc_layer": "sc", "sp_layer": "sp"}
    cls.setup_mudata(mdata, density_prior_key="density", modalities=layers)
    return cls(mdata)


def scbasset(cls):
    adata = cells(columns=18).T
    adata.X = adata.X.sign()
    adata.obsm["dna"] = np.random.default_rng(0).integers(4, size=(adata.n_obs, 1344))
    cls.setup_anndata(adata, "dna", batch_key="batch")
    return cls(adata)


def velovi(cls):
    adata = dense_cells()
    adata.layers.update(spliced=adata.X / adata.X.max(), unspliced=adata.X[::-1] / adata.X.max())
    cls.setup_anndata(adata, "spliced", "unspliced")
    return cls(adata, n_hidden=16)


def methylation(**labels):
    def build(cls):
        adata = dense_cells()
        adata.layers.update(methylated=adata.X, covered=adata.X + adata.X[::-1])
        mdata = MuData({"mCG": adata})
        mdata.obs["label"] = adata.obs["label"]
        layers = dict.fromkeys(["batch_key", *({"labels_key"} & labels.keys())], "mCG")
        cls.setup_mudata(
            mdata, "methylated", "covered", methylation_contexts=["mCG"], batch_key="batch", modalities=layers, **labels
        )
        return cls(mdata)

    return build


def scviva(cls):
    adata = cells()
    adata.obsm["X_scVI"] = np.random.default_rng(0).normal(size=(CELLS, 4)).astype("float32")
    keys = {"sample_key": "batch", "labels_key": "label"}
    cls.preprocessing_anndata(adata, k_nn=4, **keys)
    cls.setup_anndata(adata, batch_key="batch", **keys)
    return cls(adata)


def diagvi(cls):
    adatas = {"rna": cells(), "other": cells(seed=1)}
    for adata, likelihood in zip(adatas.values(), ("nb", "zinb"), strict=True):
        cls.setup_anndata(adata, batch_key="batch", labels_key="label", likelihood=likelihood)
    return cls(adatas, n_hidden=16, n_latent=4)


@dataclasses.dataclass
class Case:
    """How to build a model, and its inference methods with their arguments."""

    build: Callable
    calls: dict
    train: dict = dataclasses.field(default_factory=dict)


COMPARE = {"groupby": "label", "group1": "label0", "group2": "label1", "silent": True}
DIFFERENTIAL = {**COMPARE, "mode": "change", "n_samples_overall": 100}
LATENT = {"get_latent_representation": {}}
EXPRESSION = {**LATENT, "get_normalized_expression": {"n_samples": 2}}
PREDICTIVE = {"posterior_predictive_sample": {"n_samples": 2}}
RNA = {**EXPRESSION, **PREDICTIVE, "differential_expression": DIFFERENTIAL, "get_elbo": {}}
PEAKS = {**LATENT, "get_normalized_accessibility": {}, "differential_accessibility": DIFFERENTIAL}
METHYLATION = {
    **LATENT,
    **PREDICTIVE,
    "get_normalized_methylation": {},
    "differential_methylation": {**COMPARE, "mode": "vanilla"},
}
PREDICT = {"predict": {}}
LABELS = {"labels_key": "label", "unlabeled_category": "label2"}
PROTEIN = {"protein_expression_obsm_key": "protein", "batch_key": "batch"}
by_batch = simple(batch_key="batch")

MODELS = {
    "SCVI": Case(by_batch, {**RNA, "get_marginal_ll": {"n_mc_samples": 3}, "get_feature_correlation_matrix": {}}),
    "LinearSCVI": Case(by_batch, {**RNA, "get_loadings": {}}),
    "AUTOZI": Case(by_batch, {**RNA, "get_alphas_betas": {}}),
    "SCANVI": Case(simple(batch_key="batch", **LABELS), RNA | PREDICT),
    "TOTALVI": Case(simple(**PROTEIN), {**RNA, "get_protein_foreground_probability": {}}),
    "PEAKVI": Case(by_batch, PEAKS),
    "MULTIVI": Case(multivi, {**EXPRESSION, **PEAKS, "differential_expression": DIFFERENTIAL}),
    "CondSCVI": Case(simple(init=MIXTURE_PRIOR, labels_key="label"), {**EXPRESSION}),
    "DestVI": Case(
        from_reference("CondSCVI"), {"get_proportions": {}, "get_gamma": {}, "get_scale_for_ct": {"label": "label0"}}
    ),
    "AmortizedLDA": Case(simple(), {**LATENT, "get_feature_by_topic": {"n_samples": 5}, "get_perplexity": {}}),
    "SCAR": Case(scar, {**LATENT, "get_denoised_counts": {}}),
    "SOLO": Case(lambda cls: cls.from_scvi_model(trained("SCVI")), PREDICT),
    "GIMVI": Case(gimvi, {**LATENT, "get_imputed_values": {}}),
    "JointEmbeddingSCVI": Case(by_batch, RNA),
    "Decipher": Case(simple(), {**LATENT, "compute_imputed_gene_expression": {}}),
    "RNAStereoscope": Case(simple(labels_key="label"), {}),
    "SpatialStereoscope": Case(
        from_reference("RNAStereoscope"), {"get_proportions": {}, "get_scale_for_ct": {"y": np.array(["label0"])}}
    ),
    "CellAssign": Case(cellassign, PREDICT),
    "Tangram": Case(tangram, {"get_mapper_matrix": {}}),
    "TOTALANVI": Case(simple(**PROTEIN, **LABELS), RNA | PREDICT),
    "SCBASSET": Case(scbasset, {**LATENT, "get_cell_bias": {}}),
    "POISSONVI": Case(by_batch, PEAKS | PREDICTIVE),
    "ContrastiveVI": Case(
        by_batch,
        {**EXPRESSION, "differential_expression": COMPARE},
        {"background_indices": range(CELLS // 2), "target_indices": range(CELLS // 2, CELLS)},
    ),
    "SysVI": Case(simple(dense_cells, batch_key="batch"), {**LATENT, "get_normalized_expression": {}}),
    "VELOVI": Case(
        velovi,
        {**LATENT, "get_velocity": {}, "get_latent_time": {}, "get_expression_fit": {}, "get_state_assignment": {}},
    ),
    "MRVI": Case(
        simple(sample_key="sample", batch_key="batch"),
        {
            **LATENT,
            "get_normalized_expression": {},
            "get_local_sample_distances": {},
            "differential_expression": {"sample_cov_keys": ["batch"], "mc_samples": 3},
            "differential_abundance": {},
        },
    ),
    "METHYLVI": Case(methylation(), METHYLATION),
    "METHYLANVI": Case(methylation(**LABELS), {**LATENT, **PREDICT, "get_normalized_methylation": {}}),
    "RESOLVI": Case(
        simple(init={"semisupervised": True}, batch_key="batch", labels_key="label"),
        {**EXPRESSION, **PREDICT, "differential_expression": DIFFERENTIAL, "sample_posterior": {"num_samples": 3}},
    ),
    "SCVIVA": Case(
        scviva,
        {
            **EXPRESSION,
            **PREDICTIVE,
            "predict_neighborhood": {},
            "predict_niche_activation": {},
            "differential_expression": {**DIFFERENTIAL, "niche_mode": False},
        },
    ),
    "CYTOVI": Case(
        simple(dense_cells, batch_key="batch"), {**EXPRESSION, **PREDICTIVE, "differential_expression": COMPARE}
    ),
    "DIAGVI": Case(diagvi, {**LATENT, **PREDICTIVE, "get_imputed_values": {"query_name": "rna"}}),
    "DRVI": Case(by_batch, RNA),
    "VIVS": Case(
        simple(y_obsm_key="protein", batch_key="batch"),
        {**LATENT, "predict_t": {}, "get_importance": {"n_mc_samples": 3}},
    ),
}
# Some releases before 1.5 have MrVI under this name.
MODELS["TorchMRVI"] = MODELS["MRVI"]
