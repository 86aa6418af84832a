import { randomBytes } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { getCurrentState } from '../../api/conditions.ts';
import { ApwaError, getPublicErrorInfo } from '../../api/errors.ts';
import { API_VERSION } from '../../api/v1alpha1/fields.ts';
import { KINDS, type Resource } from '../../api/v1alpha1/kinds.ts';
import type { Settings } from '../../controllers/context.ts';
import { buildIsolationCheck } from '../../controllers/sandboxes/specs.ts';
import { type AnyKind, KubeError, type KubeObject } from '../../kube/client.ts';
import type { BatchJob } from '../../kube/cluster.ts';
import { ClusterWorkspace } from '../cluster-workspace.ts';
import type { TargetFlags } from '../workspace.ts';

const CHECK_TIMEOUT_MS = 120_000;

/** Creates the objects, polls `poll` until it returns a result, and deletes them. */
async function pollWithTemporaryObjects(
  workspace: ClusterWorkspace,
  objects: [AnyKind, KubeObject][],
  poll: () => Promise<string | undefined>,
): Promise<string> {
  const created: [AnyKind, KubeObject][] = [];
  try {
    for (const [kind, object] of objects) created.push([kind, await workspace.kube.create(kind, object)]);
    for (const deadline = Date.now() + CHECK_TIMEOUT_MS; Date.now() < deadline; await sleep(500)) {
      const result = await poll();
      if (result) return result;
    }
    throw new ApwaError(
      'Timeout',
      `No result within ${CHECK_TIMEOUT_MS / 1000} s. See: kubectl get events -n ${workspace.kube.namespace}`,
    );
  } finally {
    await Promise.all(created.map(([kind, object]) => workspace.kube.delete(kind, object)));
  }
}

async function checkKinds({ kube }: ClusterWorkspace): Promise<string> {
  const served = await kube
    .request<{ resources: { kind: string }[] }>('GET', `/apis/${API_VERSION}`)
    .catch((error: unknown) => {
      if (error instanceof KubeError && error.status === 404) return { resources: [] };
      throw error;
    });
  const missing = Object.keys(KINDS).filter((kind) => !served.resources.some((resource) => resource.kind === kind));
  if (missing.length)
    throw new ApwaError('NotInstalled', `The cluster lacks ${missing.join(', ')}. Install or upgrade the chart.`);
  return 'All kinds are served.';
}

function checkPolicies(workspace: ClusterWorkspace, settings: Settings, name: string): Promise<string> {
  const { kube } = workspace;
  const { policy, job } = buildIsolationCheck({ namespace: kube.namespace, name }, settings);
  return pollWithTemporaryObjects(
    workspace,
    [
      ['NetworkPolicy', policy],
      ['Job', job],
    ],
    async () => {
      const { succeeded, failed } = (await kube.get<BatchJob>('Job', kube.namespace, name))?.status ?? {};
      if (failed)
        throw new ApwaError(
          'NotIsolated',
          'A pod reached a port that its policy denies, or not one that it allows. Check the network plugin.',
        );
      return succeeded ? 'They are enforced.' : undefined;
    },
  );
}

/** One short call, made the way that a job makes it: with the real key, from a pod under its policy. */
function checkModel(
  workspace: ClusterWorkspace,
  { metadata: { name: model } }: Resource<'Model'>,
  name: string,
): Promise<string> {
  const metadata = { namespace: workspace.kube.namespace, name };
  const template = {
    apiVersion: API_VERSION,
    kind: 'SubtaskTemplate',
    metadata,
    spec: { model, prompt: 'Reply with the word OK.', retries: 0, cache: { revision: name } },
  };
  const job = {
    apiVersion: API_VERSION,
    kind: 'AgentJob',
    metadata,
    spec: { steps: [{ name: 'ask', template: name }] },
  };
  return pollWithTemporaryObjects(
    workspace,
    [
      ['SubtaskTemplate', template],
      ['AgentJob', job],
    ],
    async () => {
      const state = getCurrentState(await workspace.find('AgentJob', name));
      if (state?.phase === 'Stalled') throw new ApwaError(state.reason, `${state.reason}. ${state.message}`);
      return state?.phase === 'Ready' ? 'It responded to a request.' : undefined;
    },
  );
}

export async function runDoctor(target: TargetFlags): Promise<void> {
  const workspace = new ClusterWorkspace(target, 'viewer');
  const generateName = (): string => `apwa-doctor-${randomBytes(4).toString('hex')}`;
  const reportCheck = async (label: string, check: Promise<string>): Promise<boolean> => {
    const [passed, message] = await check.then(
      (text) => [true, text] as const,
      (error: unknown) => [false, getPublicErrorInfo(error).message] as const,
    );
    console.log(`${passed ? 'ok  ' : 'FAIL'}  ${label}: ${message}`);
    if (!passed) process.exitCode = 1;
    return passed;
  };

  if (!(await reportCheck('Install', checkKinds(workspace)))) return;
  const settings = workspace.operator.requestJson<Settings>('GET', 'settings');
  if (
    !(await reportCheck(
      'Operator',
      settings.then((value) => `It responds, and starts pods of ${value!.image}.`),
    ))
  )
    return;
  const operatorSettings = (await settings)!;
  const models = await workspace.list('Model');
  await Promise.all([
    reportCheck('Network policies', checkPolicies(workspace, operatorSettings, generateName())),
    ...models.map((model) => reportCheck(`Model ${model.metadata.name}`, checkModel(workspace, model, generateName()))),
  ]);
  if (!models.length) console.log(`      There is no Model in ${workspace.title} to check.`);
}
