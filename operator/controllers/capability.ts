import { createReadyState, createReconcilingState, createStalledState } from '../api/conditions.ts';
import type { Inspection } from '../api/internal/sandbox.ts';
import { computeBackoffMs } from '../common/backoff.ts';
import { LABELS } from '../kube/cluster.ts';
import { getInspectionKeyPrefix } from '../state/live-references.ts';
import { assignmentKeys } from '../store/keys.ts';
import { ensureRecord } from '../store/record.ts';
import { readOutcome } from '../store/run-records.ts';
import type { Reconciler } from './context.ts';
import { requireAllowedImage } from './sandboxes/specs.ts';
import type { Workload } from './workloads/specs.ts';
import { runWorkloads, syncChildren } from './workloads/sync.ts';

const INSPECTING = createReconcilingState('Inspecting', "A sandbox is starting, to list the Capability's tools.");

const RETRY_BACKOFF = { initialMs: 60_000, maxMs: 3_600_000, multiplier: 3 };

/** The operator never connects to a user's server, so an inspector pod in the user's namespace lists its tools. */
export const reconcileCapability: Reconciler<'Capability'> = async (context, capability) => {
  const { namespace, name, uid } = capability.metadata;
  const { spec } = capability;
  requireAllowedImage(spec.image, context.settings.caps.capabilityImages);
  const store = await context.tenants.getStore(namespace!, uid!);
  const keyPrefix = getInspectionKeyPrefix(capability);
  const outcome = await readOutcome(store, keyPrefix);
  if (outcome?.tools) {
    await syncChildren(context, capability, []);
    const tools = outcome.tools.map((tool) => tool.name);
    return { state: createReadyState('Inspected', 'Templates and tasks can use its tools.'), status: { tools } };
  }

  const inspector: Workload = { role: 'inspector', name: 'inspector', keyPrefix, sandboxes: { [name]: spec } };
  const status = { tools: undefined };
  let state = INSPECTING;
  if (outcome?.problem) {
    const logsCommand = `kubectl logs -n ${namespace} -c tools -l ${LABELS.owner}=${uid},${LABELS.role}=sandbox`;
    state = createStalledState({
      reason: outcome.problem.reason,
      message: `${outcome.problem.message} See: ${logsCommand}`,
    });
    const waitMs = Date.parse(outcome.time) + computeBackoffMs(RETRY_BACKOFF, outcome.attempts - 1) - Date.now();
    if (waitMs > 0) {
      // Keep the sandbox so that the user can read its log.
      await syncChildren(context, capability, [{ ...inspector, podCount: 0 }]);
      return { state, status, requeueMs: waitMs };
    }
  }
  const inspection: Inspection = { version: 1, name, spec };
  await ensureRecord(store, assignmentKeys.spec(keyPrefix), inspection);
  return {
    ...(await runWorkloads(context, capability, [{ ...inspector, attempt: outcome?.attempts }], state)),
    status,
  };
};
