import type { V1ResourceRequirements } from '@kubernetes/client-node';
import type { PodResources } from '../../api/v1alpha1/job.ts';
import type { PodSettings } from '../context.ts';

type Quantity = string | number;

const BINARY_SUFFIXES = ['Ki', 'Mi', 'Gi', 'Ti', 'Pi', 'Ei'];
const DECIMAL_SUFFIXES = ['m', '', 'k', 'M', 'G', 'T', 'P', 'E'];

/** The Kubernetes client's `quantityToScalar` throws on a fraction with a suffix, such as 1.5Gi. */
function parseQuantity(quantity: Quantity): number {
  const suffix = /[a-z]*$/i.exec(String(quantity))![0];
  const multiplier = BINARY_SUFFIXES.includes(suffix)
    ? 1024 ** (BINARY_SUFFIXES.indexOf(suffix) + 1)
    : 1000 ** (DECIMAL_SUFFIXES.indexOf(suffix) - 1);
  return Number.parseFloat(String(quantity)) * multiplier;
}

const selectSmaller = (a: Quantity, b: Quantity): string => String(parseQuantity(a) <= parseQuantity(b) ? a : b);
const selectLarger = (a: Quantity, b: Quantity): string => String(parseQuantity(a) >= parseQuantity(b) ? a : b);

/**
 * Applies a job's `overrides`, each limited to `caps`. Kubernetes rejects a request that exceeds its limit, so a
 * default limit is raised to the request, and a request is lowered to the job's limit.
 */
export function resolveResources(
  defaults: V1ResourceRequirements,
  overrides: PodResources | undefined,
  caps: Pick<PodSettings['caps'], 'cpu' | 'memory'>,
): V1ResourceRequirements {
  const requests = { ...defaults.requests };
  const limits = { ...defaults.limits };
  for (const name of ['cpu', 'memory'] as const) {
    const request = overrides?.requests?.[name];
    const limit = overrides?.limits?.[name];
    if (request) requests[name] = selectSmaller(request, caps[name]);
    if (limit) limits[name] = selectSmaller(limit, caps[name]);
    if (!requests[name] || !limits[name]) continue;
    if (limit) requests[name] = selectSmaller(requests[name], limits[name]);
    else limits[name] = selectLarger(requests[name], limits[name]);
  }
  return { requests, limits };
}
