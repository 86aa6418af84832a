import { once } from 'node:events';
import { createServer, isIPv6 } from 'node:net';
import express, { type Express, type NextFunction, type Request, type Response } from 'express';
import { z, ZodError } from 'zod';
import { getPublicErrorInfo, ValidationError } from '../api/errors.ts';
import {
  ACCOUNTS,
  MANAGER_PORT,
  type PodOutcome,
  podReport,
  type PodRole,
  TOKEN_HEADER,
} from '../api/internal/protocol.ts';
import {
  desiredSandboxes,
  type DesiredSandboxes,
  type Inspection,
  PROBE_PORTS,
  type SandboxStatusList,
} from '../api/internal/sandbox.ts';
import { getReasonTraits } from '../api/reasons.ts';
import { type CapabilitySpec, getCapabilitySpecs } from '../api/v1alpha1/capability.ts';
import { log } from '../common/log.ts';
import { type ClusterCache, listOwnedBy } from '../kube/cluster.ts';
import type { RunRegistry } from '../state/run-registry.ts';
import type { RetentionService, TenantRegistry } from '../state/tenants.ts';
import { assignmentKeys } from '../store/keys.ts';
import { purgeRequest } from '../store/purge.ts';
import { ignoreDamage, readRecord, writeRecord } from '../store/record.ts';
import type { Store } from '../store/store.ts';
import { Authenticator, createForbiddenError, findCurrentManager, type PodCaller } from './auth.ts';
import { type BlobOptions, createBlobRoutes, getCaller, getTenant } from './blobs.ts';
import type { CertificateAuthority } from './certificate-authority.ts';
import { handleHeartbeat } from './heartbeats.ts';

interface ApiOptions extends Omit<BlobOptions, 'assertNotSuperseded'> {
  authority: CertificateAuthority;
  cluster: ClusterCache;
  tenants: TenantRegistry;
  runRegistry: RunRegistry;
  retentionService: RetentionService;
  sandboxes: {
    sync(
      caller: PodCaller,
      capabilitySpecs: Record<string, CapabilitySpec>,
      desired: DesiredSandboxes,
    ): Promise<SandboxStatusList>;
  };
  /** The pod settings, which `apwa doctor` uses for its test pods. They are not secret: any pod's spec shows them. */
  settings: object;
  /** Enqueues the owner of a pod that has sent a heartbeat or a report. */
  enqueue(kind: string, namespace: string, name: string): void;
}

const getStore = (response: Response): Store => getTenant(response).store;

/** Pod addresses are reused, so a manager's certificate names its pod's UID. */
const getManagerServername = (podUid: string): string => `${podUid}.manager.apwa`;

function requirePodCaller(response: Response, ...roles: PodRole[]): PodCaller {
  const caller = getCaller(response);
  if (!('pod' in caller) || !roles.includes(caller.role)) throw createForbiddenError(caller);
  return caller;
}

function handleError(error: unknown, request: Request, response: Response, _next: NextFunction): void {
  let errorInfo = getPublicErrorInfo(error);
  let status = getReasonTraits(errorInfo.reason).httpStatus ?? (error instanceof ValidationError ? 400 : 500);
  if (error instanceof ZodError) {
    status = 400;
    errorInfo = {
      reason: 'BadRequest',
      message: `The request body has an invalid value at "${error.issues[0]!.path.join('.')}".`,
    };
  } else if ((error as NodeJS.ErrnoException).code === 'ENOSPC') {
    status = 507;
    errorInfo = { reason: 'StoreFull', message: "The store's volume is full. Enlarge it." };
  }
  log[status >= 500 ? 'error' : 'warn']({ method: request.method, status, ...errorInfo }, 'request failed');
  if (response.headersSent) response.destroy();
  else response.status(status).json(errorInfo);
}

/** Serves the store and the pod protocol. A caller's token gives access to its own namespace only. */
export function createApi({ cluster, tenants, runRegistry, ...options }: ApiOptions): Express {
  const authenticator = new Authenticator(cluster);
  const parseJsonBody = express.json({ type: () => true, limit: '4mb' });
  const enqueueOwner = ({ owner, namespace }: PodCaller): void => options.enqueue(owner.kind, namespace, owner.name);
  const app = express().disable('x-powered-by').disable('etag');

  app.use(async (request, response, next) => {
    const caller = await authenticator.authenticate(request.get(TOKEN_HEADER));
    authenticator.assertNotSuperseded(caller);
    response.locals.caller = caller;
    const account = 'pod' in caller ? undefined : ACCOUNTS[caller.role];
    response.locals.tenant = await tenants.resolveForAccount(caller.namespace, caller.accountUid, account);
    next();
  });

  app.use(createBlobRoutes({ ...options, assertNotSuperseded: (caller) => authenticator.assertNotSuperseded(caller) }));

  // PUT, because users may not send POST through the API server's proxy.
  app.put('/v1/purges', parseJsonBody, async (request, response) => {
    const caller = getCaller(response);
    if (caller.role !== 'editor') throw createForbiddenError(caller);
    response.json(
      await options.retentionService.purge(getTenant(response), caller.namespace, purgeRequest.parse(request.body)),
    );
  });

  app.post('/v1/heartbeat', parseJsonBody, async (request, response) => {
    const caller = requirePodCaller(response, 'manager', 'server');
    response.json(await handleHeartbeat({ cluster, runRegistry, store: getStore(response) }, caller, request.body));
    if (caller.role === 'manager') enqueueOwner(caller);
  });

  app.get('/v1/settings', (_request, response) => void response.json(options.settings));

  app.post('/v1/admissions', parseJsonBody, async (request, response) => {
    const manager = requirePodCaller(response, 'manager');
    const { token } = z.object({ token: z.string() }).parse(request.body);
    const worker = await authenticator.authenticate(token).catch((error: unknown) => {
      if (getPublicErrorInfo(error).reason !== 'Unauthenticated') throw error;
    });
    const isSameOwner = worker?.role === 'worker' && worker.owner.uid === manager.owner.uid;
    response.json(isSameOwner && worker.namespace === manager.namespace && worker.keyPrefix === manager.keyPrefix);
  });

  app.post('/v1/certificates', async (_request, response) => {
    const { pod } = requirePodCaller(response, 'manager');
    response.json(await options.authority.issueCredentials(getManagerServername(pod.metadata.uid!)));
  });

  app.get('/v1/manager', (_request, response) => {
    const { namespace, owner, keyPrefix } = requirePodCaller(response, 'worker');
    const managerHeartbeat = runRegistry.heartbeats.get(owner.uid);
    const currentManager = findCurrentManager(listOwnedBy(cluster.pods, namespace, owner.uid));
    if (managerHeartbeat?.keyPrefix !== keyPrefix || managerHeartbeat.podUid !== currentManager?.metadata.uid)
      return void response.status(404).end();
    const { address, podUid } = managerHeartbeat;
    const host = isIPv6(address) ? `[${address}]` : address;
    response.json({ url: `wss://${host}:${MANAGER_PORT}`, servername: getManagerServername(podUid) });
  });

  app.post('/v1/sandboxes', parseJsonBody, async (request, response) => {
    const pod = requirePodCaller(response, 'manager', 'inspector');
    const store = getStore(response);
    const inspection =
      pod.role === 'inspector' && (await readRecord<Inspection>(store, assignmentKeys.spec(pod.keyPrefix)));
    const capabilitySpecs = inspection
      ? { [inspection.name]: inspection.spec }
      : getCapabilitySpecs(
          (await runRegistry.readSpec(store, getCaller(response).namespace, pod.owner.uid, pod.keyPrefix)).capabilities,
        );
    response.json(await options.sandboxes.sync(pod, capabilitySpecs, desiredSandboxes.parse(request.body)));
  });

  app.post('/v1/report', parseJsonBody, async (request, response) => {
    const pod = requirePodCaller(response, 'manager', 'table', 'inspector');
    const key = assignmentKeys.outcome(pod.keyPrefix);
    const attempts = ((await ignoreDamage(readRecord<PodOutcome>(getStore(response), key)))?.attempts ?? 0) + 1;
    const outcome: PodOutcome = {
      version: 1,
      ...podReport.parse(request.body),
      attempts,
      time: new Date().toISOString(),
    };
    await writeRecord(getStore(response), key, outcome);
    enqueueOwner(pod);
    response.json(true);
  });

  return app.use(handleError);
}

/**
 * Opens the ports that sandboxes probe to verify their NetworkPolicy. Connections are closed without reading or
 * writing.
 */
export async function openProbePorts(): Promise<void> {
  // Open the canary first: a reachable control port must imply that the canary is listening.
  for (const port of [PROBE_PORTS.canary, PROBE_PORTS.control]) {
    await once(createServer({ pauseOnConnect: true }, (socket) => socket.destroy()).listen(port), 'listening');
  }
}
