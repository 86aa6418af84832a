import { hash } from 'node:crypto';
import type { V1TokenReviewStatus } from '@kubernetes/client-node';
import { ApwaError } from '../api/errors.ts';
import { ACCOUNTS, AUDIENCE, type PodRole } from '../api/internal/protocol.ts';
import { TtlCache } from '../common/ttl-cache.ts';
import { buildApiPath } from '../kube/client.ts';
import { ANNOTATIONS, type ClusterCache, isLive, LABELS, listOwnedBy, type Pod } from '../kube/cluster.ts';
import {
  assignmentKeys,
  isImageKey,
  isSegmentIndexKey,
  isTableKey,
  keyPrefixes,
  keys,
  parseCacheKey,
  parseRunKey,
  subtaskKeys,
} from '../store/keys.ts';

interface Account {
  namespace: string;
  name: string;
  uid: string;
  pod?: { name: string; uid: string };
}

export interface PodCaller {
  role: PodRole;
  namespace: string;
  accountUid: string;
  pod: Pod;
  owner: { kind: string; name: string; uid: string };
  keyPrefix: string;
}

export type Caller = PodCaller | { role: 'viewer' | 'editor'; namespace: string; accountUid: string };

const createUnauthenticatedError = (): ApwaError =>
  new ApwaError('Unauthenticated', 'The token does not belong to a live apwa pod or an apwa user ServiceAccount.');

/** Returns the manager that may act for a job: the newest one, preferring those that are not being deleted. */
export function findCurrentManager(pods: Pod[]): Pod | undefined {
  const getSortKey = ({ metadata }: Pod): string =>
    `${metadata.deletionTimestamp ? 0 : 1} ${metadata.creationTimestamp} ${metadata.name}`;
  return pods
    .filter((pod) => pod.metadata.labels?.[LABELS.role] === 'manager' && isLive(pod))
    .sort((a, b) => (getSortKey(a) < getSortKey(b) ? 1 : -1))[0];
}

export class Authenticator {
  readonly #cluster: ClusterCache;
  // Only the TokenReview is cached. Pod liveness is checked on every request.
  readonly #reviews = new TtlCache<Account>(30_000);

  constructor(cluster: ClusterCache) {
    this.#cluster = cluster;
  }

  async authenticate(token: string | undefined): Promise<Caller> {
    if (!token) throw createUnauthenticatedError();
    const account = await this.#reviews.get(hash('sha256', token), () => this.#reviewToken(token));
    const { namespace, uid: accountUid } = account;
    if (!account.pod) {
      const role = (['viewer', 'editor'] as const).find((user) => ACCOUNTS[user] === account.name);
      if (!role) throw createUnauthenticatedError();
      return { role, namespace, accountUid };
    }
    const pod = this.#cluster.pods.get(namespace, account.pod.name);
    if (pod?.metadata.uid !== account.pod.uid || !isLive(pod)) throw createUnauthenticatedError();
    const { labels = {}, annotations = {} } = pod.metadata;
    const [kind, name] = annotations[ANNOTATIONS.owner]?.split('/') ?? [];
    const keyPrefix = annotations[ANNOTATIONS.keyPrefix];
    const uid = labels[LABELS.owner];
    if (!kind || !name || !keyPrefix || !uid) throw createUnauthenticatedError();
    return {
      role: labels[LABELS.role] as PodRole,
      namespace,
      accountUid,
      pod,
      owner: { kind, name, uid },
      keyPrefix,
    };
  }

  /** Throws Superseded if `caller` is a manager that has a successor. */
  assertNotSuperseded(caller: Caller): void {
    if (caller.role !== 'manager') return;
    const currentManager = findCurrentManager(listOwnedBy(this.#cluster.pods, caller.namespace, caller.owner.uid));
    if (currentManager?.metadata.uid !== caller.pod.metadata.uid) {
      throw new ApwaError('Superseded', 'A newer manager has taken over this job.');
    }
  }

  async #reviewToken(token: string): Promise<Account> {
    const { status } = await this.#cluster.kube.request<{ status: V1TokenReviewStatus }>(
      'POST',
      buildApiPath('TokenReview'),
      {
        spec: { token, audiences: [AUDIENCE] },
      },
    );
    const [, namespace, name] = /^system:serviceaccount:([^:]+):([^:]+)$/.exec(status.user?.username ?? '') ?? [];
    // An authenticator without audience support accepts a token for any audience, and returns no `audiences`.
    if (!status.authenticated || !status.audiences?.includes(AUDIENCE) || !namespace || !name)
      throw createUnauthenticatedError();
    const getExtraField = (key: string): string | undefined =>
      status.user?.extra?.[`authentication.kubernetes.io/${key}`]?.[0];
    const podName = getExtraField('pod-name');
    return {
      namespace,
      name,
      uid: status.user!.uid!,
      pod: podName ? { name: podName, uid: getExtraField('pod-uid')! } : undefined,
    };
  }
}

export type Verb = 'read' | 'exists' | 'list' | 'write' | 'delete' | 'quarantine';

export const createForbiddenError = (caller: Caller): ApwaError =>
  new ApwaError('Forbidden', `The role "${caller.role}" is not authorized for this request.`);

/** Authorizes `verb` on `key` within the caller's tenant. The store itself rejects keys with "." or ".." segments. */
export function isAuthorized(caller: Caller, verb: Verb, key: string): boolean {
  // Detecting a damaged table file requires read access, and moving it requires write access.
  if (verb === 'quarantine')
    return (
      key.endsWith('.parquet') &&
      isTableKey(key) &&
      isAuthorized(caller, 'read', key) &&
      isAuthorized(caller, 'write', key)
    );
  const isMutation = verb === 'write' || verb === 'delete';
  const addsTable = verb === 'write' && isTableKey(key);
  const addsImage = verb === 'write' && isImageKey(key);
  // These roles cannot list images, so they read only those whose digests are in their rows.
  const readsImage = verb === 'read' && isImageKey(key);
  switch (caller.role) {
    case 'viewer':
      return !isMutation;
    case 'editor':
      return !isMutation || addsTable || addsImage;
    case 'manager': {
      const cacheKey = parseCacheKey(key);
      const callerJob = parseRunKey(caller.keyPrefix).job;
      const isCallerRunKey =
        key.startsWith(caller.keyPrefix) ||
        key.startsWith(keyPrefixes.plans(callerJob)) ||
        key === keys.finishedSteps(callerJob);
      if (!isMutation)
        return key.startsWith(keyPrefixes.tables) || readsImage || cacheKey !== undefined || isCallerRunKey;
      const isOperatorKey =
        key === assignmentKeys.spec(caller.keyPrefix) || key === assignmentKeys.outcome(caller.keyPrefix);
      // Any job may index a segment. An index only locates entries, which are verified when they are read.
      const addsIndex = verb === 'write' && isSegmentIndexKey(key);
      return addsTable || addsIndex || cacheKey?.job === callerJob || (isCallerRunKey && !isOperatorKey);
    }
    case 'table': {
      const { [ANNOTATIONS.reads]: reads = '', [ANNOTATIONS.writes]: writes } = caller.pod.metadata.annotations!;
      const inputKeys = reads.split(',').flatMap((digest) => [keys.table(digest), keys.tableMeta(digest)]);
      if (!isMutation && (key === assignmentKeys.spec(caller.keyPrefix) || inputKeys.includes(key))) return true;
      return writes === 'true' && (addsTable || addsImage || (verb === 'exists' && isTableKey(key)));
    }
    case 'worker':
      return readsImage || (verb === 'write' && key.startsWith(caller.keyPrefix + subtaskKeys.prefix));
    case 'inspector':
    case 'server':
      return verb === 'read' && key === assignmentKeys.spec(caller.keyPrefix);
    default:
      return false;
  }
}
