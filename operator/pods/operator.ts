import { once } from 'node:events';
import { mkdir, readFile, rm } from 'node:fs/promises';
import type { RequestListener } from 'node:http';
import { isIPv6 } from 'node:net';
import { hostname } from 'node:os';
import type { V1Service } from '@kubernetes/client-node';
import { API_PORT, OPERATOR_SERVICE } from '../api/internal/protocol.ts';
import { log } from '../common/log.ts';
import { createRenewingServer, RENEWAL_INTERVAL_MS } from '../common/tls.ts';
import type { PodSettings, Settings } from '../controllers/context.ts';
import { Controllers } from '../controllers/controllers.ts';
import { SandboxController } from '../controllers/sandboxes/controller.ts';
import { BRIDGE_SCRIPT } from '../controllers/sandboxes/specs.ts';
import { EgressResolver } from '../controllers/workloads/egress.ts';
import { buildApiPath, KubeClient } from '../kube/client.ts';
import { ClusterCache } from '../kube/cluster.ts';
import { LeaderElection } from '../kube/leader-election.ts';
import { createApi, openProbePorts } from '../server/api.ts';
import { loadCertificateAuthority } from '../server/certificate-authority.ts';
import { createLeaderProxy } from '../server/forward.ts';
import { createMonitoringApp, registerObjectMetrics } from '../state/metrics.ts';
import { RunRegistry } from '../state/run-registry.ts';
import { RetentionService } from '../state/tenants.ts';
import { openTenants, readStoreSettings, SCRATCH_DIRECTORY } from './store-settings.ts';

const MONITORING_PORT = 9090;

/** Pods get the Service's address and not its name, so a manager needs no DNS. */
async function getOperatorAddress(kube: KubeClient): Promise<Omit<Settings['operator'], 'ca'>> {
  const { spec } = await kube.request<V1Service>('GET', buildApiPath('Service', kube.namespace, OPERATOR_SERVICE));
  const host = isIPv6(spec!.clusterIP!) ? `[${spec!.clusterIP}]` : spec!.clusterIP;
  return {
    url: `https://${host}:${API_PORT}`,
    address: spec!.clusterIP!,
    namespace: kube.namespace,
    podLabels: spec!.selector!,
  };
}

export async function runOperator(options: { pods: string }): Promise<void> {
  const kube = new KubeClient();
  const podSettings = JSON.parse(options.pods) as PodSettings;
  const cluster = new ClusterCache(kube, podSettings.namespaces);
  const election = new LeaderElection(kube, OPERATOR_SERVICE, `${hostname()}_${process.env.APWA_POD_IP}`);
  const storeSettings = readStoreSettings();
  const tenants = await openTenants(kube, storeSettings);
  // A replica that cannot read the store exits here with the error, so a rollout keeps the old replica.
  await tenants.listKeyPrefixes();
  const shutdownController = new AbortController();
  let isReady = false;
  createMonitoringApp(() => isReady).listen(MONITORING_PORT);
  // Exiting immediately loses nothing: store writes are atomic, and their clients retry.
  process.once('SIGTERM', () => {
    shutdownController.abort();
    void election.release().finally(() => process.exit(0));
  });

  await rm(SCRATCH_DIRECTORY, { recursive: true, force: true });
  await mkdir(SCRATCH_DIRECTORY, { recursive: true });
  const [address, authority] = await Promise.all([
    getOperatorAddress(kube),
    loadCertificateAuthority(kube),
    cluster.start(shutdownController.signal),
  ]);
  const operator = { ...address, ca: authority.rootCertificate };
  const dependencies = { cluster, scratchDirectory: SCRATCH_DIRECTORY, tenants, runRegistry: new RunRegistry(cluster) };
  const settings = { ...podSettings, operator, bridge: await readFile(BRIDGE_SCRIPT, 'utf8') };
  const sandboxes = new SandboxController(cluster, settings);
  const controllers = new Controllers({
    ...dependencies,
    settings,
    sandboxes,
    egressResolver: new EgressResolver(kube),
  });

  const retentionService = new RetentionService(cluster, tenants);
  const api = createApi({
    ...dependencies,
    authority,
    settings,
    sandboxes,
    retentionService: retentionService,
    maxUploadBytes: storeSettings.maxUploadMiB * 2 ** 20,
    enqueue: (...key) => controllers.enqueue(...key),
  });
  // With a volume there is only one replica, so it serves without waiting for the previous lease to expire.
  let handleRequest: RequestListener = storeSettings.s3.bucket
    ? createLeaderProxy(() => election.getLeader(), API_PORT, { ca: operator.ca, servername: OPERATOR_SERVICE })
    : api;
  const server = await createRenewingServer(
    () => authority.issueCredentials(OPERATOR_SERVICE),
    RENEWAL_INTERVAL_MS,
    (request, response) => handleRequest(request, response),
  );
  // A large table takes longer to upload than the default five minutes.
  server.requestTimeout = 0;
  server.setTimeout(120_000);
  await once(server.listen(API_PORT), 'listening');
  await openProbePorts();
  isReady = true;

  await election.acquire(() => {
    log.error('lost the lease');
    process.exit(1);
  });
  log.info('leading');
  registerObjectMetrics(cluster);
  handleRequest = api;
  controllers.start();
  await retentionService.runGarbageCollection(storeSettings.retention, podSettings.namespaces);
}
