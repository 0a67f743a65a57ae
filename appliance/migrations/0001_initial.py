# ruff: noqa: E501

import django.contrib.postgres.fields
import django.core.validators
import django.db.models.deletion
import django.db.models.functions.datetime
from django.db import migrations, models

import appliance.models.key


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="ApiKey",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(help_text="Who or what uses it.", max_length=100)),
                ("prefix", models.CharField(editable=False, max_length=8)),
                ("digest", models.CharField(editable=False, max_length=64, unique=True)),
                (
                    "is_admin",
                    models.BooleanField(
                        default=False,
                        help_text="May manage models, policies, workers and keys, and see every job.",
                        verbose_name="administrator",
                    ),
                ),
                (
                    "cache_namespace",
                    models.CharField(
                        default=appliance.models.key.private_namespace,
                        help_text="Only keys with the same namespace reuse each other's cached prompts.",
                        max_length=100,
                        validators=[
                            django.core.validators.RegexValidator(
                                "\\A[A-Za-z0-9][A-Za-z0-9._:-]*\\Z",
                                "Use letters, digits and . _ : - only, starting with a letter or a digit.",
                            )
                        ],
                    ),
                ),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("revoked_at", models.DateTimeField(editable=False, null=True)),
            ],
            options={
                "verbose_name": "API key",
                "ordering": ("-id",),
            },
        ),
        migrations.CreateModel(
            name="CachePolicy",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "name",
                    models.CharField(
                        max_length=100,
                        unique=True,
                        validators=[
                            django.core.validators.RegexValidator(
                                "\\A[A-Za-z0-9][A-Za-z0-9._:-]*\\Z",
                                "Use letters, digits and . _ : - only, starting with a letter or a digit.",
                            )
                        ],
                    ),
                ),
                ("version", models.PositiveIntegerField(default=0, editable=False)),
                (
                    "eviction_policy",
                    models.CharField(
                        choices=[
                            ("lru", "lru"),
                            ("lfu", "lfu"),
                            ("fifo", "fifo"),
                            ("mru", "mru"),
                            ("filo", "filo"),
                            ("priority", "priority"),
                            ("slru", "slru"),
                        ],
                        default="lru",
                        help_text="Which page leaves a full tier first.",
                        max_length=32,
                    ),
                ),
                (
                    "write_policy",
                    models.CharField(
                        choices=[
                            ("write_through", "write_through"),
                            ("write_through_selective", "write_through_selective"),
                            ("write_back", "write_back"),
                        ],
                        default="write_through",
                        help_text="When a page is copied down: at once, on its first reuse, or on eviction.",
                        max_length=32,
                    ),
                ),
                (
                    "prefetch_policy",
                    models.CharField(
                        choices=[
                            ("timeout", "timeout"),
                            ("best_effort", "best_effort"),
                            ("wait_complete", "wait_complete"),
                        ],
                        default="timeout",
                        help_text="How long a job waits for pages from storage before it computes them.",
                        max_length=32,
                    ),
                ),
                (
                    "page_size",
                    models.PositiveIntegerField(
                        blank=True,
                        help_text="Tokens in a page, a multiple of the block size. Empty: the first from 32 up.",
                        null=True,
                    ),
                ),
                (
                    "device_tokens",
                    models.PositiveIntegerField(
                        blank=True,
                        help_text="The pool on the GPU. Empty: what free memory allows.",
                        null=True,
                    ),
                ),
                (
                    "host_tokens",
                    models.PositiveIntegerField(
                        default=0,
                        help_text="The pool in host memory, for each engine. 0 switches it off.",
                    ),
                ),
                (
                    "storage_url",
                    models.CharField(
                        blank=True,
                        help_text="file:///folder, redis://host:port or mooncake://host:port. Empty: no storage.",
                        max_length=1000,
                        verbose_name="storage URL",
                    ),
                ),
                (
                    "prefetch_timeout_base",
                    models.FloatField(
                        default=1.0, help_text="Seconds that the timeout policy waits for storage."
                    ),
                ),
                (
                    "prefetch_timeout_per_ki_token",
                    models.FloatField(
                        default=0.25, help_text="Further seconds for each 1,024 tokens."
                    ),
                ),
                (
                    "events_endpoint",
                    models.CharField(
                        blank=True,
                        help_text="Where to publish KV events, which carry prompt tokens. Empty: nowhere.",
                        max_length=200,
                    ),
                ),
                ("updated_at", models.DateTimeField(auto_now=True)),
            ],
            options={
                "verbose_name_plural": "cache policies",
                "ordering": ("name",),
            },
        ),
        migrations.CreateModel(
            name="Worker",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "name",
                    models.CharField(
                        max_length=200,
                        unique=True,
                        validators=[
                            django.core.validators.RegexValidator(
                                "\\A[A-Za-z0-9][A-Za-z0-9._:-]*\\Z",
                                "Use letters, digits and . _ : - only, starting with a letter or a digit.",
                            )
                        ],
                    ),
                ),
                ("hostname", models.CharField(max_length=255)),
                ("pid", models.PositiveIntegerField(verbose_name="process id")),
                ("device", models.CharField(max_length=32)),
                ("device_name", models.CharField(max_length=200)),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("running", "Running"),
                            ("draining", "Draining"),
                            ("stopped", "Stopped"),
                        ],
                        default="running",
                        max_length=16,
                    ),
                ),
                (
                    "error",
                    models.TextField(
                        blank=True, help_text="Why it stopped, if it was not asked to."
                    ),
                ),
                ("started_at", models.DateTimeField()),
                ("heartbeat_at", models.DateTimeField(verbose_name="last heartbeat")),
            ],
            options={
                "ordering": ("name",),
            },
        ),
        migrations.CreateModel(
            name="ModelConfig",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "name",
                    models.CharField(
                        help_text="What clients pass as the model.",
                        max_length=200,
                        unique=True,
                        validators=[
                            django.core.validators.RegexValidator(
                                "\\A[A-Za-z0-9][A-Za-z0-9._:-]*(/[A-Za-z0-9][A-Za-z0-9._:-]*)*\\Z",
                                "Use letters, digits and . _ : - / only, starting with a letter or a digit.",
                            )
                        ],
                    ),
                ),
                (
                    "source",
                    models.CharField(
                        help_text="A hub id, a folder on the workers, or starter.", max_length=1000
                    ),
                ),
                (
                    "revision",
                    models.CharField(
                        blank=True, help_text="A branch, tag or commit on the hub.", max_length=200
                    ),
                ),
                (
                    "adapter",
                    models.CharField(
                        blank=True,
                        help_text="A PEFT LoRA folder or hub id, merged at load.",
                        max_length=1000,
                    ),
                ),
                (
                    "enabled",
                    models.BooleanField(
                        default=True,
                        help_text="When off, workers finish its running jobs and unload it.",
                    ),
                ),
                (
                    "workers",
                    django.contrib.postgres.fields.ArrayField(
                        base_field=models.CharField(
                            max_length=200,
                            validators=[
                                django.core.validators.RegexValidator(
                                    "\\A[A-Za-z0-9][A-Za-z0-9._:-]*\\Z",
                                    "Use letters, digits and . _ : - only, starting with a letter or a digit.",
                                )
                            ],
                        ),
                        blank=True,
                        default=list,
                        help_text="Names of the workers that load it, with commas between. Empty: all of them.",
                        size=None,
                    ),
                ),
                (
                    "decoding",
                    models.JSONField(
                        blank=True,
                        default=dict,
                        help_text='For jobs that do not set them, such as {"threshold": 0.9, "max_tokens": 512}.',
                        verbose_name="decoding defaults",
                    ),
                ),
                (
                    "dtype",
                    models.CharField(
                        choices=[
                            ("auto", "auto"),
                            ("float32", "float32"),
                            ("bfloat16", "bfloat16"),
                        ],
                        default="auto",
                        help_text="auto is bfloat16 on a GPU and float32 on a CPU.",
                        max_length=16,
                    ),
                ),
                (
                    "weight_dtype",
                    models.CharField(
                        choices=[("auto", "auto"), ("fp8", "fp8")],
                        default="auto",
                        help_text="fp8 quantises the experts and dense MLPs at load.",
                        max_length=16,
                    ),
                ),
                (
                    "kv_dtype",
                    models.CharField(
                        choices=[("auto", "auto"), ("fp8", "fp8")],
                        default="auto",
                        help_text="fp8 halves a page in every tier.",
                        max_length=16,
                        verbose_name="KV dtype",
                    ),
                ),
                (
                    "block_size",
                    models.PositiveIntegerField(
                        blank=True,
                        help_text="Tokens denoised together. Empty: the checkpoint's.",
                        null=True,
                    ),
                ),
                (
                    "context_length",
                    models.PositiveIntegerField(
                        blank=True,
                        help_text="Prompt and answer together. Empty: the checkpoint's.",
                        null=True,
                    ),
                ),
                (
                    "max_running_requests",
                    models.PositiveIntegerField(
                        blank=True,
                        help_text="Jobs in one batch. Empty: chosen for the device.",
                        null=True,
                    ),
                ),
                (
                    "max_pass_tokens",
                    models.PositiveIntegerField(
                        blank=True,
                        help_text="Prompt tokens in one pass. Empty: chosen for the device.",
                        null=True,
                    ),
                ),
                (
                    "memory_fraction",
                    models.FloatField(
                        default=0.9,
                        help_text="This model's share of a GPU, for weights, activations and the pool.",
                    ),
                ),
                (
                    "kernels",
                    models.CharField(
                        choices=[("auto", "auto"), ("reference", "reference"), ("tuned", "tuned")],
                        default="auto",
                        max_length=16,
                    ),
                ),
                (
                    "attention",
                    models.CharField(
                        choices=[
                            ("auto", "auto"),
                            ("flashinfer", "flashinfer"),
                            ("triton", "triton"),
                        ],
                        default="auto",
                        max_length=16,
                    ),
                ),
                ("cuda_graphs", models.BooleanField(default=True, verbose_name="CUDA graphs")),
                ("version", models.PositiveIntegerField(default=0, editable=False)),
                ("flushes", models.JSONField(default=dict, editable=False)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                (
                    "policy",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="served_models",
                        to="appliance.cachepolicy",
                        verbose_name="cache policy",
                    ),
                ),
            ],
            options={
                "verbose_name": "model",
                "ordering": ("name",),
            },
        ),
        migrations.CreateModel(
            name="Job",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("queued", "Queued"),
                            ("running", "Running"),
                            ("succeeded", "Succeeded"),
                            ("failed", "Failed"),
                            ("cancelled", "Cancelled"),
                        ],
                        db_default="queued",
                        max_length=16,
                    ),
                ),
                ("model_name", models.CharField(max_length=200, verbose_name="model")),
                ("model_version", models.PositiveIntegerField()),
                ("input", models.JSONField()),
                ("prompt_ids", models.BinaryField(null=True)),
                ("options", models.JSONField()),
                ("salt", models.CharField(max_length=64)),
                ("priority", models.SmallIntegerField(db_default=0)),
                ("deadline", models.DateTimeField(null=True)),
                ("attempt", models.PositiveIntegerField(db_default=0)),
                ("lost_attempts", models.PositiveSmallIntegerField(db_default=0)),
                ("worker", models.CharField(db_default="", max_length=200)),
                ("lease_expires_at", models.DateTimeField(null=True)),
                ("text", models.TextField(db_default="")),
                ("output_ids", models.BinaryField(null=True)),
                ("finish_reason", models.CharField(db_default="", max_length=16)),
                ("error", models.JSONField(null=True)),
                ("prompt_tokens", models.PositiveIntegerField(db_default=0)),
                ("completion_tokens", models.PositiveIntegerField(db_default=0)),
                ("cached_tokens", models.PositiveIntegerField(db_default=0)),
                ("receipt", models.JSONField(null=True)),
                ("page_keys", models.BinaryField(null=True)),
                ("perf_dump", models.JSONField(null=True)),
                ("step_times", models.BinaryField(null=True)),
                (
                    "created_at",
                    models.DateTimeField(db_default=django.db.models.functions.datetime.Now()),
                ),
                ("started_at", models.DateTimeField(null=True)),
                ("finished_at", models.DateTimeField(null=True)),
                (
                    "key",
                    models.ForeignKey(
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="jobs",
                        to="appliance.apikey",
                    ),
                ),
                (
                    "model",
                    models.ForeignKey(
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        to="appliance.modelconfig",
                    ),
                ),
            ],
            options={
                "ordering": ("-id",),
                "indexes": [
                    models.Index(
                        condition=models.Q(("status", "queued")),
                        fields=["model", "-priority", "id"],
                        name="job_queue",
                    ),
                    models.Index(
                        condition=models.Q(("deadline__isnull", False), ("status", "queued")),
                        fields=["deadline"],
                        name="job_deadline",
                    ),
                    models.Index(fields=["status", "-id"], name="job_by_status"),
                    models.Index(fields=["key", "-id"], name="job_by_key"),
                    models.Index(fields=["model", "-id"], name="job_by_model"),
                ],
            },
        ),
        migrations.CreateModel(
            name="PolicyRevision",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("version", models.PositiveIntegerField()),
                ("settings", models.JSONField()),
                ("author", models.CharField(max_length=200)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                (
                    "policy",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="revisions",
                        to="appliance.cachepolicy",
                    ),
                ),
            ],
            options={
                "ordering": ("-version",),
                "constraints": [
                    models.UniqueConstraint(
                        fields=("policy", "version"), name="one_revision_per_version"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="EngineState",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("loading", "Loading"),
                            ("ready", "Ready"),
                            ("draining", "Draining"),
                            ("failed", "Failed"),
                        ],
                        max_length=16,
                    ),
                ),
                ("model_version", models.PositiveIntegerField()),
                ("policy_name", models.CharField(max_length=100)),
                ("policy_version", models.PositiveIntegerField()),
                ("progress", models.JSONField(null=True)),
                ("error", models.TextField(blank=True)),
                ("loaded_at", models.DateTimeField(null=True)),
                ("pool_tokens", models.PositiveIntegerField(null=True)),
                ("capacity", models.PositiveIntegerField(default=0)),
                ("jobs", models.PositiveIntegerField(default=0)),
                ("stats", models.JSONField(default=dict)),
                ("totals", models.JSONField(default=dict)),
                (
                    "model",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="engines",
                        to="appliance.modelconfig",
                    ),
                ),
                (
                    "worker",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="engines",
                        to="appliance.worker",
                    ),
                ),
            ],
            options={
                "verbose_name": "engine",
                "ordering": ("id",),
                "constraints": [
                    models.UniqueConstraint(fields=("worker", "model"), name="one_engine_per_model")
                ],
            },
        ),
    ]
