// What `optimize` compares, and the checks of an optimized step that need no request.
import { ValidationError } from '../../api/errors.ts';
import type { ResolvedSchema } from '../../json-schema/resolve.ts';
import { createStepError } from '../pipeline/step-checks.ts';
import type { StepSetup } from '../pipeline/step-subtasks.ts';
import { createEmbeddingTemplate } from './classifier-embedder.ts';
import { listClassifierFields } from './classifier-fields.ts';

export interface ComparedField {
  name: string;
  schema: ResolvedSchema;
  isJudged: boolean;
}

/** Whether a value of `schema` can hold a string that the schema does not list. */
function allowsFreeText(schema: ResolvedSchema, visited: Set<unknown> = new Set()): boolean {
  return schema.variants.some((variant) => {
    if (variant.values || visited.has(variant)) return false;
    visited.add(variant);
    const { types, properties, additionalProperties } = variant;
    if (types.includes('string') || (types.includes('object') && !properties.size && !additionalProperties))
      return true;
    const children = [
      ...(types.includes('object') ? [...properties.values(), additionalProperties ?? []].flat() : []),
      ...(types.includes('array') ? variant.listItems() : []),
    ];
    return children.some((child) => allowsFreeText(child, visited));
  });
}

/** An empty list means that the template has no properties to compare, so the judge compares the whole output. */
export function listComparedFields(setup: StepSetup): ComparedField[] {
  const { fields, judge } = setup.step.optimize!;
  const { validator, sourceLocation } = setup.template;
  const properties = validator.schema?.resolved.getProperties() ?? new Map<string, ResolvedSchema>();
  const unknown = fields?.find((name) => !properties.has(name));
  if (unknown !== undefined) {
    const names = [...properties.keys()].join(', ') || 'none';
    throw createStepError(
      setup,
      `optimize.fields names "${unknown}", which is not in the output.schema of ${sourceLocation}. Its properties are: ${names}.`,
    );
  }
  const comparedProperties = [...properties].filter(([name]) => fields?.includes(name) ?? true);
  const textNames = comparedProperties.filter(([, schema]) => allowsFreeText(schema)).map(([name]) => name);
  if (!judge && !fields && (textNames.length || !properties.size)) {
    throw createStepError(
      setup,
      properties.size
        ? `the output field "${textNames[0]}" is free text, which cannot be compared for equality. List the fields to compare in optimize.fields, or set optimize.judge to a Model.`
        : `the output of ${sourceLocation} is free text, which cannot be compared for equality. Give it an output.schema with fields, or set optimize.judge to a Model.`,
    );
  }
  return comparedProperties.map(([name, schema]) => ({
    name,
    schema,
    isJudged: judge !== undefined && textNames.includes(name),
  }));
}

export function checkOptimizedStep(setup: StepSetup): void {
  const { template, step } = setup;
  if (template.usesTools || template.workflow) {
    throw createStepError(
      setup,
      `optimize needs one model request per row, but ${template.sourceLocation} uses ${template.workflow ? 'a WorkflowGraph' : 'tools'}.`,
    );
  }
  const { models = [], judge, embeddingModel } = step.optimize!;
  if (embeddingModel) {
    listClassifierFields(setup);
    createEmbeddingTemplate(setup);
  }
  listComparedFields(setup);
  for (const model of models) template.withModel(model);
  // Pack sizes of one Model can be ranked by tokens, but different Models cannot.
  const names = new Set([template.model!, ...models, ...[judge ?? [], embeddingModel ?? []].flat()]);
  const unpriced = names.size > 1 ? [...names].find((name) => !template.getPricing(name)) : undefined;
  if (unpriced !== undefined) {
    throw new ValidationError(
      'PricesMissing',
      `Step "${step.name}": optimize compares the prices of its Models. Set spec.pricing on Model "${unpriced}".`,
    );
  }
}
