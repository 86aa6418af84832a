import { ValidationError } from '../../api/errors.ts';
import { KubeClient } from '../../kube/client.ts';
import { openTenants, readStoreSettings, SCRATCH_DIRECTORY } from '../../pods/store-settings.ts';
import type { Tenant, TenantRegistry } from '../../state/tenants.ts';
import { formatBytes } from '../../store/quota.ts';
import { transferFiles } from '../../store/store.ts';

function openRegistry(): Promise<TenantRegistry> {
  return openTenants(new KubeClient(), readStoreSettings());
}

async function isInUse(tenants: TenantRegistry, keyPrefix: string): Promise<boolean> {
  return (await tenants.findByNamespace(keyPrefix.split('_')[0]!))?.keyPrefix === keyPrefix;
}

async function openAbandonedTenant(tenants: TenantRegistry, keyPrefix: string): Promise<Tenant> {
  if (!(await tenants.listKeyPrefixes()).includes(keyPrefix))
    throw new ValidationError('NotFound', `The store has no directory "${keyPrefix}". See: apwa store list`);
  if (await isInUse(tenants, keyPrefix))
    throw new ValidationError('InUse', `The namespace of "${keyPrefix}" exists, and its data is its own.`);
  return tenants.openByKeyPrefix(keyPrefix);
}

export async function listTenants(): Promise<void> {
  const tenants = await openRegistry();
  for (const keyPrefix of await tenants.listKeyPrefixes()) {
    // With a list of namespaces, the operator cannot see the others.
    const state = await isInUse(tenants, keyPrefix).then(
      (isUsed) => (isUsed ? 'in use' : 'abandoned'),
      () => 'unknown',
    );
    const { storedBytes, limitBytes } = await tenants.openByKeyPrefix(keyPrefix).quota.refresh();
    const quota = state === 'in use' ? ` of ${formatBytes(limitBytes)}` : '';
    console.log(`${keyPrefix}\t${state}\t${formatBytes(storedBytes)}${quota}`);
  }
}

export async function transferTenant(keyPrefix: string, namespace: string): Promise<void> {
  const tenants = await openRegistry();
  const source = await openAbandonedTenant(tenants, keyPrefix);
  const target = await tenants.findByNamespace(namespace);
  if (!target) throw new ValidationError('NotFound', `Create the namespace ${namespace} first.`);
  console.log(
    `Moved ${await transferFiles(source.store, target.store, SCRATCH_DIRECTORY)} files to namespace ${namespace}.`,
  );
}

export async function eraseTenant(keyPrefix: string): Promise<void> {
  const { store } = await openAbandonedTenant(await openRegistry(), keyPrefix);
  await store.eraseIncompleteWrites();
  await store.erase('');
  console.log(`Erased ${keyPrefix}.`);
}
