import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { createServer, type RequestListener, type Server } from 'node:http';
import type { AddressInfo } from 'node:net';
import { getPromotedDag, getServedWorkflow, listWorkflowModels } from '../../agents/workflow/workflow.ts';
import { ValidationError } from '../../api/errors.ts';
import { APPROVED_PLAN_ANNOTATION, type SecretKeyRef } from '../../api/v1alpha1/fields.ts';
import { withServingBudgets } from '../../local/model-budgets.ts';
import { readLocalObject } from '../../local/state-directory.ts';
import { readManifestFiles, readSecretFlags } from '../input.ts';
import type { TargetFlags } from '../workspace.ts';

const LOOPBACK_HOST = /^(127\.0\.0\.1|localhost|\[::1\])(:\d+)?$/;

/** Listens on loopback, and only for requests addressed to it: this prevents DNS rebinding. */
export async function listenOnLoopback(app: RequestListener, port: number): Promise<Server> {
  const server = createServer((request, response) => {
    if (LOOPBACK_HOST.test(request.headers.host ?? '')) app(request, response);
    else response.writeHead(421).end('Use 127.0.0.1 or localhost.');
  });
  await once(server.listen(port, '127.0.0.1'), 'listening');
  return server;
}

function waitForSignal(): Promise<unknown> {
  return Promise.race([once(process, 'SIGINT'), once(process, 'SIGTERM')]);
}

export interface ServeFlags {
  secret?: Record<string, string>;
  filename: string[];
  port: number;
  state: string;
  graph?: string;
  approve?: string;
}

export async function serveGraph(flags: ServeFlags): Promise<void> {
  const manifests = await readManifestFiles(flags.filename);
  const graphs = manifests
    .list('WorkflowGraph')
    .filter(({ metadata }) => metadata.name === (flags.graph ?? metadata.name));
  if (graphs.length !== 1) {
    throw new ValidationError(
      'InvalidFlag',
      graphs.length
        ? 'The manifests contain several WorkflowGraphs. Choose one with --graph.'
        : 'The manifests contain no such WorkflowGraph.',
    );
  }
  const graph = graphs[0]!;
  const { spec, metadata } = graph;
  const status = (await readLocalObject(flags.state, 'WorkflowGraph', metadata.name))?.status;
  const approved = flags.approve ?? metadata.annotations?.[APPROVED_PLAN_ANNOTATION];
  const workflow = getServedWorkflow(spec, status, approved);
  const models = Object.fromEntries(
    listWorkflowModels(workflow).map((name) => [
      name,
      manifests.require('Model', name, manifests.getSourceLocation(graph)).spec,
    ]),
  );

  const secrets = readSecretFlags(flags.secret);
  const readKey = async ({ name, key }: SecretKeyRef): Promise<string | undefined> =>
    manifests.readSecret(name, key, secrets)?.trim();
  const ref = spec.serve.anonymous ? undefined : spec.serve.apiKeySecretRef;
  if (ref && !(await readKey(ref)))
    throw new ValidationError(
      'KeyMissing',
      `serve.apiKeySecretRef needs its Secret among the manifests, or --secret ${ref.name}/${ref.key}=VARIABLE.`,
    );
  const [{ createGraphApi }, { GraphService }] = await Promise.all([
    import('../../serving/api.ts'),
    import('../../serving/graph-service.ts'),
  ]);
  const service = new GraphService(workflow, models, readKey);
  const api = createGraphApi({
    name: metadata.name,
    service,
    concurrency: spec.serve.concurrency,
    key: ref && (() => readKey(ref)),
  });
  const server = await listenOnLoopback(api, flags.port);
  const variant = getPromotedDag(spec, status, approved) ? 'optimized' : 'as written';
  console.error(
    `Serving ${metadata.name}, ${variant}, at http://127.0.0.1:${(server.address() as AddressInfo).port}/v1`,
  );

  await withServingBudgets(flags.state, models, service.limiter, async () => {
    await waitForSignal();
    await once(server.close(), 'close');
    service.close();
  });
}

export interface DashboardFlags extends TargetFlags {
  port: number;
}

export async function serveDashboard(flags: DashboardFlags): Promise<void> {
  // Imported here, so that `apwa serve` does not load DuckDB.
  const [{ createDashboard }, { openWorkspace, withTables }] = await Promise.all([
    import('../../dashboard/app.ts'),
    import('../workspace.ts'),
  ]);
  const workspace = await openWorkspace(flags);
  // Reports a missing permission or cluster in the terminal, not on the first page.
  await workspace.list('AgentJob');
  await withTables(workspace.store, async (tables) => {
    const { title, store } = workspace;
    // Every user of the machine can connect to a loopback port.
    const token = randomBytes(24).toString('base64url');
    const app = createDashboard(
      {
        title,
        store,
        tables,
        list: (kind) => workspace.list(kind),
        find: (kind, name) => workspace.find(kind, name),
      },
      token,
    );
    const server = await listenOnLoopback(app, flags.port);
    console.log(
      `The dashboard for ${title} is at http://127.0.0.1:${(server.address() as AddressInfo).port}/?token=${token}`,
    );
    await waitForSignal();
    server.close().closeAllConnections();
  });
}
