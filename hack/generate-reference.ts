import { API_VERSION } from '../operator/api/v1alpha1/fields.ts';
import { type Kind, KINDS } from '../operator/api/v1alpha1/kinds.ts';
import { buildCrdSchema, PRESENTATION, type Schema } from './generate-crds.ts';

function formatType(schema: Schema): string {
  if (schema.enum) return schema.enum.map((value) => `\`${value}\``).join(', ');
  return schema.items ? `list of ${formatType(schema.items)}` : schema.type!;
}

function formatRules(schema: Schema | undefined): string[] {
  return (schema?.['x-kubernetes-validations'] ?? []).map(({ message }) => `Rule: ${message}.`);
}

function rows(schema: Schema, prefix: string): string[] {
  if (schema.items) return rows(schema.items, `${prefix}[]`);
  return Object.entries(schema.properties ?? {}).flatMap(([name, field]) => {
    const notes = [
      prefix.startsWith('spec') && schema.required?.includes(name) && '**Required.**',
      field.description,
      field.default !== undefined &&
        typeof field.default !== 'object' &&
        `Default: \`${JSON.stringify(field.default)}\`.`,
      ...formatRules(field),
      ...formatRules(field.items),
    ];
    const path = `${prefix}.${name}`;
    return [`| \`${path}\` | ${formatType(field)} | ${notes.filter(Boolean).join(' ')} |`, ...rows(field, path)];
  });
}

function section(kind: Kind): string {
  const { description, shortNames } = PRESENTATION[kind];
  const spec = buildCrdSchema(KINDS[kind].spec);
  return [
    `## ${kind}\n`,
    `${[description, `Short name: \`${shortNames[0]}\`.`, ...formatRules(spec)].join(' ')}\n`,
    '| Field | Type | Meaning |\n| --- | --- | --- |',
    ...rows(spec, 'spec'),
    ...rows(buildCrdSchema(KINDS[kind].status), 'status'),
  ].join('\n');
}

export function reference(): string {
  const intro = `All kinds are namespaced, in \`${API_VERSION}\`. \`kubectl get apwa\` lists them together.`;
  return `# Reference\n\n${[intro, ...(Object.keys(KINDS) as Kind[]).map(section)].join('\n\n')}\n`;
}
