import { randomBytes } from 'node:crypto';
import type { V1Service } from '@kubernetes/client-node';
import { sortTopologically } from '../agents/workflow/dag.ts';
import {
  computeGraphHash,
  getOptimizedDag,
  getPromotedDag,
  getServedWorkflow,
  getSettledState,
  listWorkflowModels,
} from '../agents/workflow/workflow.ts';
import { createReconcilingState, createStalledState, type ResourceState } from '../api/conditions.ts';
import { ApwaError, type ErrorInfo, ValidationError } from '../api/errors.ts';
import { GRAPH_PORT, GRAPH_TLS_PORT, type ServingSpec } from '../api/internal/protocol.ts';
import { getReasonTraits } from '../api/reasons.ts';
import { APPROVED_PLAN_ANNOTATION, OPTIMIZED_DAG_ANNOTATION } from '../api/v1alpha1/fields.ts';
import type { Workflow, WorkflowGraphStatus } from '../api/v1alpha1/graph.ts';
import type { Resource } from '../api/v1alpha1/kinds.ts';
import type { ModelSpec } from '../api/v1alpha1/model.ts';
import { computeFingerprint } from '../common/json.ts';
import {
  buildControls,
  computeInputsHash,
  createOptimizationSnapshot,
  getGraphJobName,
  listGraphInputs,
} from '../engine/snapshot.ts';
import { ignoreStatusCode, type KubeObject } from '../kube/client.ts';
import { ANNOTATIONS, LABELS } from '../kube/cluster.ts';
import { assignmentKeys } from '../store/keys.ts';
import { ensureRecord, writeRecord } from '../store/record.ts';
import { readOutcome, readRunResult } from '../store/run-records.ts';
import type { Store } from '../store/store.ts';
import type { Context, Reconciler } from './context.ts';
import { resolveInputs } from './inputs.ts';
import { buildRunWorkloads, createStallState, resolveModelAccess } from './job/run.ts';
import { buildPodPeer, buildTcpPorts } from './workloads/egress.ts';
import { buildDeployment, buildNamedChildMetadata, buildService, type Workload } from './workloads/specs.ts';
import { runWorkloads } from './workloads/sync.ts';

type Graph = Resource<'WorkflowGraph'>;

interface GraphServer {
  workload: Workload;
  url: string;
  tlsURL?: string;
  keySecret?: string;
}

/** Generates the API key. The operator may create a Secret but never read one, so only users can retrieve the key. */
async function ensureApiKeySecret({ cluster }: Context, graph: Graph, workload: Workload, name: string): Promise<void> {
  if (graph.status?.keySecret === name) return;
  const secret = {
    metadata: buildNamedChildMetadata(graph, workload, name),
    stringData: { apiKey: randomBytes(32).toString('base64url') },
  };
  await ignoreStatusCode(409, cluster.kube.create('Secret', secret));
}

const HTTP_PORT = { name: 'http', port: GRAPH_PORT };
const HTTPS_PORT = { name: 'https', port: GRAPH_TLS_PORT };

async function ensureService({ cluster }: Context, graph: Graph, workload: Workload, name: string): Promise<void> {
  const namespace = graph.metadata.namespace!;
  const existing =
    cluster.services.get(namespace, name) ??
    (await ignoreStatusCode(409, cluster.kube.create('Service', buildService(graph, workload, name)))) ??
    (await cluster.kube.get<KubeObject>('Service', namespace, name));
  if (existing && existing.metadata.labels?.[LABELS.owner] === graph.metadata.uid) {
    const ports = graph.spec.serve.tls ? [HTTP_PORT, HTTPS_PORT] : [HTTP_PORT];
    // A patch keeps the Service's address, and with it the clients' open connections.
    if ((existing as V1Service).spec?.ports?.length !== ports.length)
      await cluster.kube.mergePatch('Service', existing, { spec: { ports } });
    return;
  }
  // The Service belongs to a deleted graph of the same name, and is about to be garbage-collected.
  if (existing?.metadata.labels?.[LABELS.owner])
    throw new ApwaError('ServiceTaken', `The Service ${name} is still being deleted.`);
  throw new ValidationError(
    'ServiceTaken',
    `The Service ${name} already exists and is not owned by this WorkflowGraph. Rename one of them.`,
  );
}

/**
 * Creates the serving pods' dependencies. The pod template includes the spec's hash, so a change triggers a rollout.
 */
async function ensureServing(
  context: Context,
  store: Store,
  graph: Graph,
  workflow: Workflow,
  models: Record<string, ModelSpec>,
): Promise<GraphServer | undefined> {
  const { name, namespace } = graph.metadata as { name: string; namespace: string };
  const { replicas, anonymous, apiKeySecretRef, concurrency, clientNamespaces, tls } = graph.spec.serve;
  if (!replicas) return undefined;
  const serviceName = /^[a-z][-a-z0-9]{0,50}$/.test(name) ? `${name}-graph` : `graph-${computeFingerprint(name)}`;
  const key = anonymous ? undefined : (apiKeySecretRef ?? { name: `${serviceName}-key`, key: 'apiKey' });
  const spec: ServingSpec = { version: 1, name, workflow, models, concurrency, key, tlsSecret: tls?.secretName };
  const keyPrefix = assignmentKeys.task(computeFingerprint(spec));
  await ensureRecord(store, assignmentKeys.spec(keyPrefix), spec);

  const { egress, secrets } = await resolveModelAccess(context, namespace, models);
  const ports = buildTcpPorts(GRAPH_PORT, ...(tls ? [GRAPH_TLS_PORT] : []));
  const tlsFiles = tls ? ['tls.crt', 'tls.key'].map((file) => ({ name: tls.secretName, key: file })) : [];
  const ingress = [{ from: [namespace, ...clientNamespaces].map((from) => buildPodPeer(from)), ports }];
  const workload: Workload = {
    role: 'server',
    name: 'server',
    keyPrefix,
    podCount: replicas,
    egress,
    ingress,
    secrets: [...secrets, ...(key ? [key] : []), ...tlsFiles],
  };
  if (key && !apiKeySecretRef) await ensureApiKeySecret(context, graph, workload, key.name);
  await ensureService(context, graph, workload, serviceName);
  const host = `${serviceName}.${namespace}.svc`;
  return {
    workload,
    url: `http://${host}:${GRAPH_PORT}/v1`,
    tlsURL: tls && `https://${host}:${GRAPH_TLS_PORT}/v1`,
    keySecret: key?.name,
  };
}

/** Whether every pod that can receive a query runs this workload's spec. */
function isRolledOut({ cluster, settings }: Context, graph: Graph, workload: Workload): boolean {
  const desired = buildDeployment(graph, workload, settings).metadata;
  const existing = cluster.deployments.get(desired.namespace!, desired.name);
  if (!existing || existing.metadata.annotations?.[ANNOTATIONS.hash] !== desired.annotations![ANNOTATIONS.hash])
    return false;
  const { observedGeneration, replicas, updatedReplicas, availableReplicas } = existing.status ?? {};
  return (
    observedGeneration === existing.metadata.generation &&
    [replicas, updatedReplicas, availableReplicas].every((replicaCount) => replicaCount === workload.podCount)
  );
}

interface OptimizationResult {
  /** Undefined when the optimization is finished or not configured. */
  state?: ResourceState;
  extraConditions?: ResourceState['extraConditions'];
  status?: WorkflowGraphStatus;
  workloads: Workload[];
}

const NO_RUN = {
  run: undefined,
  inputsHash: undefined,
  progress: undefined,
  optimization: undefined,
  failure: undefined,
};
const OPTIMIZATION_STARTING = createReconcilingState('Optimizing', 'The pods are starting.');
const OUTDATED: ErrorInfo = {
  reason: 'InputsChanged',
  message: 'The questions or a Model have changed since this optimization. Change optimize.runId to run it again.',
};

/** Reconciles the optimization, which runs with the same manager and worker pods as an AgentJob. */
async function advanceOptimization(
  context: Context,
  store: Store,
  graph: Resource<'WorkflowGraph'>,
): Promise<OptimizationResult> {
  const { metadata, spec, status = {} } = graph;
  if (!spec.optimize) return { status: NO_RUN, workloads: [] };
  const namespace = metadata.namespace!;
  const inputs = await resolveInputs(context, store, namespace, listGraphInputs(spec));
  const keyPrefix = assignmentKeys.run(getGraphJobName(metadata.name), status.run ?? '');
  const heartbeat = context.runRegistry.heartbeats.get(metadata.uid!);
  const state = heartbeat?.keyPrefix === keyPrefix ? heartbeat.state : undefined;

  const isCurrent = status.run?.startsWith(computeGraphHash(spec));
  // A run tracks edits to its inputs until it reports progress, and while it has failed or is stalled on a Model.
  const isRestartable =
    !status.optimization && (!status.progress || status.failure || getReasonTraits(state?.stall?.reason).concernsModel);
  if (!isCurrent || isRestartable) {
    if (inputs.blocked) return { state: inputs.blocked, status: NO_RUN, workloads: [] };
    const snapshot = createOptimizationSnapshot(metadata.name, spec, inputs.value);
    if (snapshot.id !== status.run) {
      buildControls({ budget: spec.optimize.budget, suspend: false }, snapshot.models);
      await writeRecord(store, assignmentKeys.spec(assignmentKeys.run(snapshot.job, snapshot.id)), snapshot);
      return {
        state: OPTIMIZATION_STARTING,
        status: { ...NO_RUN, run: snapshot.id, inputsHash: computeInputsHash(snapshot) },
        workloads: [],
      };
    }
  }
  if (status.failure) return { state: createStalledState(status.failure), workloads: [] };
  if (status.optimization) {
    const isOutdated = inputs.value && computeInputsHash(inputs.value) !== status.inputsHash;
    return { extraConditions: isOutdated ? { Outdated: OUTDATED } : undefined, workloads: [] };
  }

  const run = await context.runRegistry.readSpec(store, namespace, metadata.uid!, keyPrefix);
  const outcome = await readOutcome(store, keyPrefix);
  if (outcome?.problem) {
    const failure = { reason: outcome.problem.reason, message: outcome.problem.message.slice(0, 2000) };
    return { state: createStalledState(failure), status: { failure }, workloads: [] };
  }
  const result = outcome && (await readRunResult(store, run));
  if (result) {
    const { optimization, progress } = result;
    return {
      state: createReconcilingState('Optimizing', 'The result is being recorded.'),
      status: { optimization, progress },
      workloads: [],
    };
  }
  const { workloads, egressHint } = await buildRunWorkloads(context, namespace, run, 1);
  const runningState = state?.stall
    ? createStallState(state.stall, egressHint)
    : createReconcilingState('Optimizing', 'The original graph is served during optimization. See status.progress.');
  return { state: runningState, status: state && { progress: state.progress }, workloads };
}

/** The annotation is a copy for users and tools. The operator reads it only to skip an unchanged write. */
async function annotateOptimizedDag({ cluster }: Context, graph: Resource<'WorkflowGraph'>): Promise<void> {
  const dag = getOptimizedDag(graph.spec, graph.status);
  const dagJson = dag && JSON.stringify(dag);
  if (graph.metadata.annotations?.[OPTIMIZED_DAG_ANNOTATION] === dagJson) return;
  await cluster.kube.mergePatch('WorkflowGraph', graph, {
    metadata: { annotations: { [OPTIMIZED_DAG_ANNOTATION]: dagJson ?? null } },
  });
}

export const reconcileGraph: Reconciler<'WorkflowGraph'> = async (context, graph) => {
  const { metadata, spec } = graph;
  const namespace = metadata.namespace!;
  sortTopologically(spec, spec.agents);
  const store = await context.tenants.getStore(namespace, metadata.uid!);
  const inputs = await resolveInputs(context, store, namespace, {
    tables: [],
    templates: [],
    models: listWorkflowModels(spec),
  });
  if (inputs.blocked) return { state: inputs.blocked };

  const optimization = await advanceOptimization(context, store, graph);
  const status = { ...graph.status, ...optimization.status };
  const approvedId = metadata.annotations?.[APPROVED_PLAN_ANNOTATION];
  const server = await ensureServing(
    context,
    store,
    graph,
    getServedWorkflow(spec, status, approvedId),
    inputs.value.models,
  );
  await annotateOptimizedDag(context, graph);

  const isRolloutComplete = !server || isRolledOut(context, graph, server.workload);
  const settledState = isRolloutComplete
    ? getSettledState(graph, status, approvedId)
    : createReconcilingState('RollingOut', 'The serving pods are starting.');
  const state = optimization.state ?? { ...settledState, extraConditions: optimization.extraConditions };
  const running = await runWorkloads(
    context,
    graph,
    [...optimization.workloads, ...(server ? [server.workload] : [])],
    state,
  );
  const serving = getPromotedDag(spec, status, approvedId) ? 'Optimized' : 'Original';
  return {
    state: running.state,
    requeueMs: running.state.phase === 'Ready' ? undefined : running.requeueMs,
    status: {
      ...optimization.status,
      url: server?.url,
      tlsURL: server?.tlsURL,
      keySecret: server?.keySecret,
      ...(isRolloutComplete && { serving }),
    },
  };
};
