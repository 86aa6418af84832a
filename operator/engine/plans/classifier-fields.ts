// The output fields that a classifier produces, and the checks of `optimize.embeddingModel` that need no request.
import type { Json } from '../../common/json.ts';
import type { ResolvedSchema } from '../../json-schema/resolve.ts';
import { createStepError } from '../pipeline/step-checks.ts';
import type { StepSetup } from '../pipeline/step-subtasks.ts';
import type { ClassifierHead } from './classifier-model.ts';

/** Training time grows with the square of this, because more classes also need more labels. */
const MAX_CLASS_COUNT = 256;

export interface ClassifierField extends ClassifierHead {
  name: string;
  /** The value of each class. `undefined` omits an optional field. */
  values: (Json | undefined)[];
}

/** Undefined if `schema` allows a value that it does not list. */
function listValues({ variants }: ResolvedSchema): Json[] | undefined {
  if (variants.some(({ values, types }) => !values && types.some((type) => type !== 'boolean' && type !== 'null')))
    return undefined;
  const allValues = variants.flatMap(
    ({ values, types }) => values ?? types.flatMap((type): Json[] => (type === 'null' ? [null] : [true, false])),
  );
  return [...new Map(allValues.map((value) => [JSON.stringify(value), value])).values()];
}

/** Throws a ValidationError if a classifier cannot produce the step's output. */
export function listClassifierFields(setup: StepSetup): ClassifierField[] {
  const { validator, sourceLocation, template } = setup.template;
  const createError = (cause: string): Error =>
    createStepError(setup, `optimize.embeddingModel trains a classifier, ${cause}`);
  if (template.attachments?.length) throw createError(`which reads only text, but ${sourceLocation} has attachments.`);
  const schema = validator.schema?.resolved;
  if (!schema?.getProperties().size)
    throw createError(`so ${sourceLocation} needs an output.schema whose properties are enums or booleans.`);
  const fields = [...schema.getProperties()].map(([name, property]): ClassifierField => {
    const listedValues = listValues(property);
    if (!listedValues)
      throw createError(
        `which cannot produce the output field "${name}" of ${sourceLocation}. Make it an enum or a boolean, or move it to another step.`,
      );
    const isRequired = schema.variants.every(({ required }) => required.has(name));
    const values = isRequired ? listedValues : [...listedValues, undefined];
    const isCompared = setup.step.optimize!.fields?.includes(name) ?? true;
    return { name, values, classCount: values.length, isCompared };
  });
  const classCount = fields.reduce((total, field) => total + field.classCount, 0);
  if (classCount > MAX_CLASS_COUNT)
    throw createError(
      `which supports ${MAX_CLASS_COUNT} values in all fields together, but ${sourceLocation} lists ${classCount}.`,
    );
  return fields;
}
